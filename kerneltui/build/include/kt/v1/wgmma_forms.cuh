// wgmma's instruction for each N. Inline PTX must name every accumulator, so each N needs a text of its own.
#pragma once
#include "core.cuh"

#define KT_D16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KT_D32 KT_D16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KT_D48 KT_D32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define KT_D64 KT_D48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define KT_D80 KT_D64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KT_D96 KT_D80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KT_D112 KT_D96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define KT_D128 KT_D112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define KT_D144 KT_D128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define KT_D160 KT_D144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define KT_D176 KT_D160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define KT_D192 KT_D176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define KT_D208 KT_D192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define KT_D224 KT_D208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define KT_D240 KT_D224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define KT_D256 KT_D240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define KT_F(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define KT_F16 KT_F(0)
#define KT_F32 KT_F16, KT_F(8)
#define KT_F48 KT_F32, KT_F(16)
#define KT_F64 KT_F48, KT_F(24)
#define KT_F80 KT_F64, KT_F(32)
#define KT_F96 KT_F80, KT_F(40)
#define KT_F112 KT_F96, KT_F(48)
#define KT_F128 KT_F112, KT_F(56)
#define KT_F144 KT_F128, KT_F(64)
#define KT_F160 KT_F144, KT_F(72)
#define KT_F176 KT_F160, KT_F(80)
#define KT_F192 KT_F176, KT_F(88)
#define KT_F208 KT_F192, KT_F(96)
#define KT_F224 KT_F208, KT_F(104)
#define KT_F240 KT_F224, KT_F(112)
#define KT_F256 KT_F240, KT_F(120)

#define KT_WGMMA_TEXT(n, type, keep, operands)      \
  "{\n.reg .pred p;\nsetp.ne.b32 p, " keep ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" KT_D##n "}, " operands ";\n}"
#define KT_FROM_SHARED(n, type, i0, i1, i2, i3, i4)                            \
  asm volatile(KT_WGMMA_TEXT(n, type, i2, i0 ", " i1 ", p, 1, 1, " i3 ", " i4) \
               : KT_F##n : "l"(a), "l"(b), "r"(keep), "n"(kTransA), "n"(kTransB))
#define KT_FROM_REGISTERS(n, type, i0, i1, i2, i3, i4, i5, i6)                                      \
  asm volatile(KT_WGMMA_TEXT(n, type, i5, "{" i0 ", " i1 ", " i2 ", " i3 "}, " i4 ", p, 1, 1, " i6) \
               : KT_F##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep), "n"(kTransB))

// i0 to i6 are the operands that follow the accumulators.
#define KT_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                            \
  template <bool kHalf, int kTransA, int kTransB>                                          \
  KT_DEV void from_shared(float (&d)[n / 2], uint64_t a, uint64_t b, int keep) {           \
    if constexpr (kHalf) KT_FROM_SHARED(n, "f16", i0, i1, i2, i3, i4);                     \
    else KT_FROM_SHARED(n, "bf16", i0, i1, i2, i3, i4);                                    \
  }                                                                                        \
  template <bool kHalf, int kTransB>                                                       \
  KT_DEV void from_registers(float (&d)[n / 2], const uint32_t* a, uint64_t b, int keep) { \
    if constexpr (kHalf) KT_FROM_REGISTERS(n, "f16", i0, i1, i2, i3, i4, i5, i6);          \
    else KT_FROM_REGISTERS(n, "bf16", i0, i1, i2, i3, i4, i5, i6);                         \
  }

namespace kt::detail {
KT_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
KT_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
KT_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
KT_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
KT_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
KT_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
KT_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
KT_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
KT_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
KT_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
KT_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
KT_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
KT_WGMMA(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
KT_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
KT_WGMMA(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126")
KT_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
}  // namespace kt::detail
