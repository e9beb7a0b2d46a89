"""Hugging Face architectures at a tiny size, beyond the models of the benchmark."""

import torch
import transformers as hf

from benchmarks.models import random_tokens

WIDTHS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TEXT = WIDTHS | {"vocab_size": 101, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
T5_WIDTHS = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

ARCHITECTURES = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**DECODER, **EXPERTS)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER)),
    "gpt_neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT, use_cache=False)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**T5_WIDTHS, vocab_size=101, decoder_start_token_id=0, use_cache=False)
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**WIDTHS, image_size=16, patch_size=4)
    ),
}


def build(name):
    """A function that gives the model's logits and loss, its inputs, and the model."""
    model = ARCHITECTURES[name]().eval()
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}
    else:
        ids, mask = random_tokens(2, 7, 101, pad_left=False)
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}

    def run(inputs):
        result = model(**inputs)
        return result.logits, result.loss

    return run, (inputs,), model
