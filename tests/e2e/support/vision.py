"""Small vision-language checkpoints with random weights, and random images for them."""

import base64
import dataclasses
import io

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from support import tiny
from support.families import ALL_VARIANTS
from support.server import serve

QWEN_TOWER = {"depth": 2, "hidden_size": 48, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 128}
QWEN_TOWER |= {"num_position_embeddings": 25}
GEMMA_TOWER = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 24}
GEMMA_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
GEMMA_KEYS = ["boi_token_id", "image_token_id", "eoi_token_id"]
QWEN_KEYS = ["vision_start_token_id", "image_token_id", "vision_end_token_id"]
MARKERS = ["<open>", "<image>", "<close>"]
TOWERS = {
    "qwen3.5": (QWEN_TOWER, {}),
    "qwen4-exp": (QWEN_TOWER | {"out_hidden_size": 64}, {}),
    "qwen3-vl": (QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [1, 0]}, {"num_hidden_layers": 3}),
    "qwen3-vl-moe": (QWEN_TOWER | {"deepstack_visual_indexes": [0]}, {}),
    "gemma4-unified": ({"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80}, {}),
    "gemma4": (GEMMA_TOWER | {"standardize": True}, {"use_bidirectional_attention": "vision"}),
    "gemma4-e4b": (GEMMA_TOWER | {"use_clipped_linears": True}, {}),
}


class VisionModel:
    """A checkpoint with its image processor, and transformers' results on it."""

    def __init__(self, folder, variant):
        self.folder, self.is_qwen = folder, variant.startswith("qwen")
        usual, (tower, text) = ALL_VARIANTS[variant], TOWERS[variant]
        special_tokens = dataclasses.replace(
            usual.special_tokens, special=" ".join([usual.special_tokens.special, *MARKERS])
        )
        first = len(usual.special_tokens.special.split())
        ids = dict(zip(QWEN_KEYS if self.is_qwen else GEMMA_KEYS, range(first, first + 3), strict=True))
        multimodal = dataclasses.replace(
            usual, special_tokens=special_tokens, towers={"vision_config": tower, **ids}
        )
        self.model = tiny.write_checkpoint(folder, multimodal, torch.float32, **text)
        for name, tensor in self.model.state_dict().items():
            if name.endswith(("put_min", "put_max")):
                tensor.uniform_(1, 2).mul_(1 if name.endswith("max") else -1)
            elif name.endswith(("std_bias", "std_scale")):
                tensor.normal_(1, 0.5)
        self.model.save_pretrained(folder)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if self.is_qwen:
            size = {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}
            colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
            self.processor = transformers.Qwen2VLImageProcessor(patch_size=16, size=size, **colours)
        elif variant == "gemma4-unified":
            self.processor = transformers.Gemma4UnifiedImageProcessor(max_soft_tokens=70)
        else:
            self.processor = transformers.Gemma4ImageProcessor(max_soft_tokens=70)
        self.processor.save_pretrained(folder)

    def logprobs(self, content, files, reply):
        """Before each token of the reply. `content` has {} for each image."""
        images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
        inputs = dict(self.processor(images, return_tensors="pt"))
        counts = (
            inputs["image_grid_thw"].prod(1) // 4 if self.is_qwen else inputs.pop("num_soft_tokens_per_image")
        )
        content = content.format(*(MARKERS[0] + MARKERS[1] * int(count) + MARKERS[2] for count in counts))
        messages = [{"role": "user", "content": content}]
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor([prompt + reply[:-1]])
        kinds = (tokens == self.model.config.image_token_id).int()
        if self.model.config.model_type == "gemma4_unified":
            # Its forward() would let images attend both ways in every layer. This is the mask that it gives
            # generate(), and that Gemma 4 has in vLLM and llama.cpp.
            embeds = self.model.get_input_embeddings()(tokens)
            masks = self.model.create_masks_for_generate(self.model.config, embeds, None, None, None, kinds)
            inputs["attention_mask"] = masks
        with torch.no_grad():
            logits = self.model(tokens, mm_token_type_ids=kinds, use_cache=False, **inputs).logits
        return prompt, logits[0, len(prompt) - 1 :].log_softmax(-1)

    def serve(self, *flags):
        return serve(
            self.folder, "--dtype", "float32", "--max-model-len", 1024, "--max-num-batched-tokens", 44, *flags
        )


def picture(width, height, kind="PNG", mode="RGB", seed=0, **options):
    noise = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, width // 4 + 1, 4), np.uint8)
    image = Image.fromarray(noise).resize((width, height), Image.Resampling.NEAREST)
    file = io.BytesIO()
    (image if mode == "RGBA" else image.convert("RGB").convert(mode)).save(file, kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()
