"""The dtypes a checkpoint can hold, by their torch names."""

# name: (bytes per element, safetensors name). Without a safetensors name, a shard file lists the data as bytes.
_DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    **{f"int{bits}": (bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    **{f"complex{bits}": (bits // 8, None) for bits in (32, 64, 128)},
    **{f"{kind}{bits}": (1, None) for kind in ("int", "uint") for bits in range(1, 8)},
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"), (1, None)),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu"), (1, None)),
    "bits16": (2, None),
    "bfloat16": (2, "BF16"),
    "bcomplex32": (4, None),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
}

ITEM_SIZES = {name: size for name, (size, _) in _DTYPES.items()}
SAFETENSORS_NAMES = {name: other for name, (_, other) in _DTYPES.items() if other}

# The floats that weights can be cast to, by each name that people use for them.
FLOAT_SPELLINGS = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("float64", "fp64", "f64", "double"), "float64"),
}
