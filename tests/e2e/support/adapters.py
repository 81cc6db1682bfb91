"""LoRA adapters with random weights, written by peft."""

import copy
import sys
from unittest import mock

import peft
import torch

# Only gptqmodel's packing code is installed, which peft would see as a broken install. It caches this check.
with mock.patch.dict(sys.modules, gptqmodel=None):
    peft.import_utils.is_gptqmodel_available()


def write_adapter(folder, model, seed=0, spread=0.05, **settings):
    """Returns a copy of the model with the adapter in it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, tensor in adapted.state_dict().items():
        if "lora_B" in name:
            tensor.normal_(0, spread)
    adapted.save_pretrained(folder)
    return adapted.base_model.model
