from types import SimpleNamespace

import torch

from kerneltui.workload.worker.context import write_context


class Padded(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        return torch.nn.functional.pad(x, (0, 1)) if self.config.pads else x


def test_a_writer_is_told_the_settings_that_the_code_reads_and_no_others():
    config = SimpleNamespace(pads=True, owner="someone")
    model = torch.nn.Sequential(Padded(config), Padded(config))
    text = write_context(model, lambda: [torch.ones(4)], training=False)
    assert text.count("pads=True") == 1 and "self.0.config: pads=True\n" in text
    assert "someone" not in text
