"""The block's structure and the form of its call. It holds no tensor's values."""


DESCRIPTION = {
    'phase': 'forward',
    'autocast': None,
    'index': None,
    'index_path': (),
    'call': ('tuple', (('tuple', ()), ('dict', (('input_ids', ('tensor', 0)), ('token_type_ids', None), ('position_ids', None), ('inputs_embeds', None), ('past_key_values_length', 0))))),
    'inputs': 1,
    'result': ('tensor', 1),
    'updates': (),
    'outputs': (1,),
    'names': [],
    'module': ('module', 'transformers.models.bert.modeling_bert:BertEmbeddings', 'adee1414deb7', (('_parameters', ('dict', ())), ('_buffers', ('dict', (('position_ids', ('tensor', 0)), ('token_type_ids', ('tensor', 1))))), ('_modules', ('dict', (('word_embeddings', ('module', 'torch.nn.modules.sparse:Embedding', '', (('_parameters', ('dict', (('weight', ('tensor', 2)),))), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('embedding_dim', 384), ('max_norm', None), ('norm_type', ('float', '2.0')), ('num_embeddings', 30522), ('padding_idx', 0), ('scale_grad_by_freq', False), ('sparse', False)))), ('position_embeddings', ('module', 'torch.nn.modules.sparse:Embedding', '', (('_parameters', ('dict', (('weight', ('tensor', 3)),))), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('embedding_dim', 384), ('max_norm', None), ('norm_type', ('float', '2.0')), ('num_embeddings', 512), ('padding_idx', None), ('scale_grad_by_freq', False), ('sparse', False)))), ('token_type_embeddings', ('module', 'torch.nn.modules.sparse:Embedding', '', (('_parameters', ('dict', (('weight', ('tensor', 4)),))), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('embedding_dim', 384), ('max_norm', None), ('norm_type', ('float', '2.0')), ('num_embeddings', 2), ('padding_idx', None), ('scale_grad_by_freq', False), ('sparse', False)))), ('LayerNorm', ('module', 'torch.nn.modules.normalization:LayerNorm', '', (('_parameters', ('dict', (('weight', ('tensor', 5)), ('bias', ('tensor', 6))))), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('elementwise_affine', True), ('eps', ('float', '1e-12')), ('normalized_shape', ('tuple', (384,)))))), ('dropout', ('module', 'torch.nn.modules.dropout:Dropout', '', (('_parameters', ('dict', ())), ('_buffers', ('dict', ())), ('_modules', ('dict', ())), ('_non_persistent_buffers_set', ('set', ())), ('inplace', False), ('p', ('float', '0.1')))))))), ('_non_persistent_buffers_set', ('set', ('position_ids', 'token_type_ids'))))),
    'weights': [((1, 512), (512, 1), 'int64', False), ((1, 512), (512, 1), 'int64', False), ((30522, 384), (384, 1), 'float16', True), ((512, 384), (384, 1), 'float16', True), ((2, 384), (384, 1), 'float16', True), ((384,), (1,), 'float16', True), ((384,), (1,), 'float16', True)],
    'frozen': (0, 1),
    'instances': [('embeddings.position_ids', 'embeddings.token_type_ids', 'embeddings.word_embeddings.weight', 'embeddings.position_embeddings.weight', 'embeddings.token_type_embeddings.weight', 'embeddings.LayerNorm.weight', 'embeddings.LayerNorm.bias')],
}
