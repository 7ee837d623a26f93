from kerneltui.policy.diagnosis import diagnose
from kerneltui.records.session import Branch
from kerneltui.records.verdict import KernelInfo, own_share
from tests.search.kit import MATMUL, correct


def test_the_diagnosis_says_where_the_time_goes():
    own = KernelInfo("gemm", True, 255, 48, 65536, 0.7, 1, (8, 8), (256,), 0.125)
    verdict = correct(1, kernels=(KernelInfo("convert", False, time_ms=0.1), own), own_share=0.875)
    assert diagnose(MATMUL, Branch("b1", 0, "i1", "m", None, "write", verdict=verdict)) == [
        "It takes 1 ms, 100% of PyTorch eager's speed.",
        "The problem is compute-bound, with a floor of 0.5 ms. This takes 2.00 times that (50% of the limit), "
        "at 137 of 274 TFLOP/s.",
        "Kernel gemm: 0.7 ms (88% of the kernels' time), 64 blocks of 256 threads, which leaves 68 of 132 "
        "multiprocessors idle, 255 registers a thread, 48 bytes spilled to local memory, 64 KB of shared memory a "
        "block, occupancy at most 12%.",
        "PyTorch's kernel convert: 0.1 ms (13% of the kernels' time).",
        "About 0.2 ms passes between kernels: launches and work on the host.",
        "Only 88% of the time is in its own kernels; PyTorch does the rest.",
        "Its error is 1.0e-07, which is fp32 grade; fp32 is demanded.",
    ]


def said_of(counters=None, **facts):
    branch = Branch("b1", 0, "i1", "m", None, "write", verdict=correct(1, **facts), counters=counters)
    return "\n".join(diagnose(MATMUL, branch))


def test_a_kernel_that_does_all_the_work_is_not_said_to_leave_some_to_pytorch():
    kernels = (KernelInfo("norm", time_ms=0.14), KernelInfo("at::cat", False, time_ms=0.8, packing_ms=0.8))
    kernels += (KernelInfo("Memset", False, time_ms=0.06),)
    repacking = said_of(kernels=kernels, own_share=own_share(kernels), keeps_weights=True)
    assert "Kernels that repack the weights take 0.8 ms of every call" in repacking
    assert "\nMemset: 0.06 ms" in repacking and "Only" not in repacking
    assert "they do all the arithmetic, and the rest is Python" in said_of(own_share=0.14, left_to_pytorch=())
    assert "PyTorch does the rest: gelu, sum." in said_of(own_share=0.14, left_to_pytorch=("gelu", "sum"))


def test_every_profiled_launch_and_the_card_under_load_are_told():
    counters = {"kernel": "up", "tensor cores active, %": "80", "2: kernel": "down", "load: power, W": "690"}
    assert said_of(counters).splitlines()[-3:] == [
        "Nsight Compute: kernel up; tensor cores active, % 80.",
        "Nsight Compute: kernel down.",
        "The card, when it is called without a pause: power, W 690.",
    ]
