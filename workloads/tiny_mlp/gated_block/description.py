"""The block's structure and the form of its call. It holds no tensor's values."""

import tiny_mlp

DESCRIPTION = {
    'phase': 'forward',
    'autocast': None,
    'index': None,
    'index_path': (),
    'call': ('tuple', (('tuple', (('tensor', 0),)), ('dict', ()))),
    'inputs': 1,
    'result': ('tensor', 1),
    'updates': (),
    'outputs': (1,),
    'names': [],
    'module': ('module', 'tiny_mlp:GatedBlock', 'e69b54e7bc05', (('_parameters', ('dict', (('scale', ('tensor', 0)),))), ('_buffers', ('dict', ())), ('_modules', ('dict', (('gate', ('module', 'torch.nn.modules.linear:Linear', '', (('_parameters', ('dict', (('weight', ('tensor', 1)), ('bias', None)))), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('in_features', 32), ('out_features', 64)))), ('up', ('module', 'torch.nn.modules.linear:Linear', '', (('_parameters', ('dict', (('weight', ('tensor', 2)), ('bias', None)))), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('in_features', 32), ('out_features', 64)))), ('down', ('module', 'torch.nn.modules.linear:Linear', '', (('_parameters', ('dict', (('weight', ('tensor', 3)), ('bias', None)))), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('in_features', 64), ('out_features', 32))))))), ('_non_persistent_buffers_set', ('set', ())))),
    'weights': [((32,), (1,), 'float32', True), ((64, 32), (32, 1), 'float32', True), ((64, 32), (32, 1), 'float32', True), ((32, 64), (64, 1), 'float32', True)],
    'frozen': (),
    'instances': [('0.scale', '0.gate.weight', '0.up.weight', '0.down.weight'), ('4.scale', '4.gate.weight', '4.up.weight', '4.down.weight'), ('7.scale', '7.gate.weight', '7.up.weight', '7.down.weight')],
}
