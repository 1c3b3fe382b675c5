"""How each ONNX operator is written with the operators of `tracetune.ir.ops`."""
