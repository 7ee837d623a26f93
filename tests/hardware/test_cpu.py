from kerneltui.hardware import cpu


def test_data_caches_are_told_from_the_first_level_on(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_CACHES", tmp_path)
    assert (cpu.describe().inner_cache_bytes, cpu.describe().cache_bytes) == ((), 0)
    caches = [("Data", "48K"), ("Instruction", "32K"), ("Unified", "2048K"), ("Unified", "32768K"), ("Unified", "")]
    for number, (kind, size) in enumerate(caches):
        (cache := tmp_path / f"index{number}").mkdir()
        (cache / "type").write_text(f"{kind}\n")
        (cache / "size").write_text(f"{size}\n")
    assert (cpu.describe().inner_cache_bytes, cpu.describe().cache_bytes) == ((48 << 10, 2 << 20), 32 << 20)
