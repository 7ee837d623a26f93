import torch
import kernel
from problem import Model


STRIDES = (37632, 1, 5376, 768)
SCRATCH_HALVES = 3136 * 768 + 3168 * 3072 + 256  # xn, H and the counters; every call writes them anew


class ModelNew(Model):
    _scratch = None

    def forward(self, features):
        if features.stride() != STRIDES:
            features = features.contiguous(memory_format=torch.channels_last)
        scratch = self._scratch
        if scratch is None:
            scratch = self._scratch = torch.empty(SCRATCH_HALVES, dtype=torch.float16, device=features.device)
        y = torch.empty_like(features)
        parts = self._modules
        conv, norm, up, down = parts["dwconv"], parts["layernorm"], parts["pwconv1"], parts["pwconv2"]
        kernel.convnext_layer(
            features.data_ptr(),
            y.data_ptr(),
            conv.weight,
            conv.bias,
            norm.weight,
            norm.bias,
            up.weight,
            up.bias,
            down.weight,
            down.bias,
            self.layer_scale_parameter,
            scratch,
        )
        return y
