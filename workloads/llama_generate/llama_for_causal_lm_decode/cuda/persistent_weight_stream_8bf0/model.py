from array import array

import torch
import kernel
from problem import Model

_address = torch.Tensor.data_ptr
_SCRATCH_WORDS = 3072 + 3 * 2048 + 8192


def _slot(module, name="weight"):
    """The dictionary and key under which a module keeps a tensor."""
    for holder in (module._parameters, module._buffers):
        if name in holder:
            return holder, name
    return module.__dict__, name


class _Plan:
    """The weights' addresses, in the order of the kernel's table, and the handoff buffers."""

    def __init__(self, owner, old):
        model = owner.model
        modules = []
        for layer in model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            modules += [
                layer.input_layernorm,
                attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj,
                mlp.gate_proj, mlp.up_proj, mlp.down_proj,
                layer.post_attention_layernorm,
            ]
        modules += [model.norm] + [owner.lm_head] * 7 + [model.norm, model.embed_tokens]
        self.slots = [_slot(module) for module in modules] + [_slot(model.rotary_emb, "inv_freq")]
        tensors = [holder[name] for holder, name in self.slots]
        if len(tensors) != 155 or not all(t.is_cuda and t.is_contiguous() for t in tensors):
            raise ValueError("expected 16 layers with contiguous weights on the GPU")
        if any(t.dtype != torch.bfloat16 for t in tensors[:-1]):
            raise ValueError("expected bfloat16 weights")
        if tensors[-1].dtype not in (torch.float32, torch.bfloat16):
            raise ValueError("expected float32 or bfloat16 inv_freq")
        self.freq_bf16 = int(tensors[-1].dtype == torch.bfloat16)
        self.addresses = [t.data_ptr() for t in tensors]
        self.table = array("q", self.addresses)
        # No copies: these only keep the addresses readable until a move has been noticed.
        self.storages = [t.untyped_storage() for t in tensors]
        self.device = tensors[0].device
        if old is not None and old.device == self.device:
            self.scratch = old.scratch
        else:
            self.scratch = torch.zeros(_SCRATCH_WORDS, dtype=torch.int32, device=self.device)

    def first_moved(self):
        holder, name = self.slots[1]
        return holder[name].data_ptr() != self.addresses[1]

    def any_moved(self):
        return [holder[name].data_ptr() for holder, name in self.slots] != self.addresses


class ModelNew(Model):
    _decode_plan = None

    def _apply(self, *args, **kwargs):
        self.__dict__["_decode_plan"] = None
        return super()._apply(*args, **kwargs)

    def _make_plan(self):
        plan = self.__dict__["_decode_plan"] = _Plan(self, self._decode_plan)
        return plan

    def forward(self, input_ids, attention_mask, position_ids, *caches):
        if len(caches) != 48:
            raise ValueError("expected keys, values and a length for each of 16 layers")
        plan = self._decode_plan
        if plan is None or plan.first_moved():
            plan = self._make_plan()
        cache_table = array("q", list(map(_address, caches)))
        logits = torch.empty((1, 1, 128256), dtype=torch.bfloat16, device=plan.device)
        kernel.decode(input_ids, attention_mask, position_ids, logits, plan.scratch.data_ptr(),
                      plan.table.buffer_info()[0], cache_table.buffer_info()[0], plan.freq_bf16, 0)
        # The full test runs while the GPU works. If a weight has moved, repeat the step on the same cache row.
        if plan.any_moved():
            plan = self._make_plan()
            kernel.decode(input_ids, attention_mask, position_ids, logits, plan.scratch.data_ptr(),
                          plan.table.buffer_info()[0], cache_table.buffer_info()[0], plan.freq_bf16, 1)
        return logits
