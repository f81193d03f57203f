"""mPLUG-Owl in PyTorch, with the published tensor names, since transformers has no such model.

fixtures/mplug-owl-outputs.npz holds it to the outputs of that project's own two releases.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional


def group(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def rows(count, width):
    return nn.Parameter(torch.empty(1, count, width))


def attend(queries, keys, values):
    """All are pictures x rows x heads x head size; the result has its heads joined."""
    by_head = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    return functional.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)


class TowerLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.input_layernorm = nn.LayerNorm(width, 1e-6)
        self.self_attn = group(query_key_value=nn.Linear(width, 3 * width), dense=nn.Linear(width, width))
        self.post_attention_layernorm = nn.LayerNorm(width, 1e-6)
        self.mlp = group(fc1=nn.Linear(width, hidden), fc2=nn.Linear(hidden, width))

    def forward(self, x):
        fused = self.self_attn.query_key_value(self.input_layernorm(x))
        x = x + self.self_attn.dense(attend(*fused.unflatten(-1, (self.heads, 3, -1)).unbind(-2)))
        inner = self.mlp.fc1(self.post_attention_layernorm(x))
        return x + self.mlp.fc2(inner * torch.sigmoid(1.702 * inner))


class Tower(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, patch = config["hidden_size"], config["patch_size"]
        self.embeddings = group(
            cls_token=rows(1, width),
            position_embedding=rows(1 + (config["image_size"] // patch) ** 2, width),
            patch_embed=nn.Conv2d(3, width, patch, stride=patch, bias=False),
            pre_layernorm=nn.LayerNorm(width, 1e-6),
        )
        self.encoder = group(
            layers=nn.Sequential(*(TowerLayer(config) for _ in range(config["num_hidden_layers"])))
        )
        self.post_layernorm = nn.LayerNorm(width, 1e-6)

    def forward(self, pixels):
        start = self.embeddings
        patches = start.patch_embed(pixels).flatten(2).transpose(1, 2)
        x = torch.cat([start.cls_token.expand(len(pixels), -1, -1), patches], 1) + start.position_embedding
        return self.post_layernorm(self.encoder.layers(start.pre_layernorm(x)))


class CrossAttention(nn.Module):
    """Without dropout, whose masks PyTorch would draw differently."""

    def __init__(self, config):
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.norm1, self.normk = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = group(**{name: nn.Linear(width, width) for name in ("query", "key", "value")})
        if config.get("add_bias_kv"):
            self.attention.bias_k, self.attention.bias_v = rows(1, width), rows(1, width)
        mlp = group(
            w1=nn.Linear(width, hidden),
            w2=nn.Linear(hidden, width),
            w3=nn.Linear(width, hidden),
            ffn_ln=nn.LayerNorm(hidden, 1e-6),
        )
        self.output = group(out_proj=nn.Linear(width, width), norm2=nn.LayerNorm(width), mlp=mlp)

    def forward(self, x, pictures):
        attention, mlp = self.attention, self.output.mlp
        q = self.norm1(x)
        memory = torch.cat([q, self.normk(pictures)], 1)
        keys, values = attention.key(memory), attention.value(memory)
        if hasattr(attention, "bias_k"):
            keys = torch.cat([keys, attention.bias_k.expand(len(x), -1, -1)], 1)
            values = torch.cat([values, attention.bias_v.expand(len(x), -1, -1)], 1)
        heads = (tensor.unflatten(-1, (self.heads, -1)) for tensor in (attention.query(q), keys, values))
        x = q + self.output.out_proj(attend(*heads))
        normed = self.output.norm2(x)
        return x + mlp.w2(mlp.ffn_ln(functional.silu(mlp.w1(normed)) * mlp.w3(normed)))


class MplugOwl(nn.Module):
    def __init__(self, config):
        super().__init__()
        sizes, width = config["visual_abstractor_config"], config["text_config"]["hidden_size"]
        layers = [group(crossattention=CrossAttention(sizes)) for _ in range(sizes["num_hidden_layers"])]
        self.vision_model = Tower(config["vision_config"])
        self.query_tokens = rows(config["num_query_tokens"], sizes["hidden_size"])
        self.abstractor = group(
            encoder=group(layers=nn.ModuleList(layers)),
            visual_fc=nn.Linear(sizes["hidden_size"], width),
            vit_eos=rows(1, width),
        )
        self.language_model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config["text_config"]))

    def features(self, pixels):
        pictures = self.vision_model(pixels.to(self.query_tokens.dtype))
        x = self.query_tokens.expand(len(pixels), -1, -1)
        for layer in self.abstractor.encoder.layers:
            x = layer.crossattention(x, pictures)
        return torch.cat([self.abstractor.visual_fc(x), self.abstractor.vit_eos.expand(len(x), -1, -1)], 1)

    def embed(self, input_ids, pixel_values=None):
        """The id 0, <unk>, stands for the pictures' features."""
        embedded = self.language_model.get_input_embeddings()(input_ids)
        if pixel_values is None:
            return embedded
        return embedded.masked_scatter((input_ids == 0)[..., None], self.features(pixel_values))

    def forward(self, input_ids, pixel_values=None, **_):
        return self.language_model(inputs_embeds=self.embed(input_ids, pixel_values), use_cache=False)


def empty_model(folder):
    from transformers.initialization import no_init_weights

    with no_init_weights():
        return MplugOwl(json.loads((Path(folder) / "config.json").read_text()))


def load(folder):
    model = empty_model(folder)
    model.load_state_dict(
        {k: v for file in Path(folder).glob("model*.safetensors") for k, v in load_file(file).items()}
    )
    return model


def write_checkpoint(folder, **abstractor):
    """A small model of sizes that are not round, with the tiny preset's tokenizer."""
    from support.checkpoints import randomise
    from support.programs import TRAIN, run

    run(TRAIN, "init", preset="mplug-owl-tiny", output_dir=folder)
    file = Path(folder) / "config.json"
    config = json.loads(file.read_text())
    config["num_query_tokens"] = 5
    config["text_config"].update(
        hidden_size=72, intermediate_size=107, num_attention_heads=6, num_key_value_heads=6
    )
    config["vision_config"].update(hidden_size=60, intermediate_size=83, num_attention_heads=3, image_size=42)
    sizes = dict(hidden_size=60, encoder_hidden_size=60, intermediate_size=91, num_attention_heads=5)
    config["visual_abstractor_config"].update(sizes | abstractor)
    file.write_text(json.dumps(config))
    model = empty_model(folder)
    randomise(model)
    save_file(model.state_dict(), Path(folder) / "model.safetensors", metadata={"format": "pt"})
    return Path(folder)
