"""PyTorch models with the weights that bitsandbytes gives back after quantising them."""

from support.reference import PROJECTIONS


def dequantised(weight, bits, quant_type="nf4", double_quant=True):
    import torch
    from bitsandbytes import functional

    if bits == 8:
        return functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(weight)[:2])
    with torch.compiler.set_stance("force_eager"):
        codes, state = functional.quantize_4bit(
            weight, quant_type=quant_type, compress_statistics=double_quant
        )
        return functional.dequantize_4bit(codes, state).reshape(weight.shape)


def quantise_layers(model, layers, **flags):
    decoder = model.model.language_model if hasattr(model, "model") else model.language_model.model
    for name, module in decoder.layers[:layers].named_modules():
        if name.endswith(tuple(PROJECTIONS)):
            module.weight.data = dequantised(module.weight.data, **flags)
    return model
