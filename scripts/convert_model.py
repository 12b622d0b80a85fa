"""Convert a SmolLM2 checkpoint to the 8-bit GGUF file that llama.cpp reads, without PyTorch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

CHECKPOINT_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def convert(checkpoint: Path, target: Path) -> None:
    """Write the model in the folder `checkpoint` to the file `target`."""
    config = _read_json(checkpoint / "config.json")
    unfinished = target.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    _add_architecture(writer, config)
    _add_tokenizer(writer, checkpoint, config)
    _add_weights(writer, checkpoint, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(target)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    tokenizer = _read_json(checkpoint / "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    controls = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)  # The chat template writes its own.
    writer.add_chat_template(_read_json(checkpoint / "tokenizer_config.json")["chat_template"])


def _add_weights(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    eight_bit = gguf.GGMLQuantizationType.Q8_0
    for name, weights in _read_tensors(checkpoint / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = _pair_rotary_rows(weights, head_size)
        new_name = names[name.removesuffix(".weight")] + ".weight"
        if weights.ndim == 1:
            writer.add_tensor(new_name, weights)
        else:
            writer.add_tensor(new_name, gguf.quantize(weights, eight_bit), raw_dtype=eight_bit)


def _read_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The bfloat16 tensors of a safetensors file, as float32."""
    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        origin = file.tell()
        for name, tensor in index.items():
            if name == "__metadata__":
                continue
            start, end = tensor["data_offsets"]
            file.seek(origin + start)
            raw = np.frombuffer(file.read(end - start), np.uint8)
            values = gguf.dequantize(raw, gguf.GGMLQuantizationType.BF16)
            yield name, values.reshape(tensor["shape"])


def _pair_rotary_rows(weights: np.ndarray, head_size: int) -> np.ndarray:
    """Hugging Face rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    within_head = np.arange(head_size).reshape(2, -1).T.ravel()
    head_starts = np.arange(0, len(weights), head_size)
    return weights[np.add.outer(head_starts, within_head).ravel()]
