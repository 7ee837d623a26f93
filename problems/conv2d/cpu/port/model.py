import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, x):
        conv = self.conv
        size, stride, padding = conv.kernel_size[0], conv.stride[0], conv.padding[0]
        height, width = ((side + 2 * padding - size) // stride + 1 for side in x.shape[2:])
        y = x.new_empty(x.shape[0], conv.out_channels, height, width)
        kernel.conv2d(x, conv.weight, conv.bias, y, *x.shape, *y.shape[1:], size, stride, padding)
        return y
