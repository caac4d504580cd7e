"""A fairseq-style checkpoint's settings and weights, moved onto transformers' modules."""

import ast
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ... import UserError
from ..contract import SAMPLE_RATE
from ..fast.wav2vec2 import PackedWav2Vec2
from .unpickle import as_plain, read_checkpoint

_LAYER_NORM_EPSILON = 1e-5  # fairseq standardises a waveform with `layer_norm`
_FINETUNED_PREFIX = "w2v_encoder.w2v_model."

# fairseq's name and default for each of transformers' settings.
_SETTINGS = {
    "num_hidden_layers": ("encoder_layers", 12),
    "hidden_size": ("encoder_embed_dim", 768),
    "intermediate_size": ("encoder_ffn_embed_dim", 3072),
    "num_attention_heads": ("encoder_attention_heads", 12),
    "do_stable_layer_norm": ("layer_norm_first", False),
    "conv_bias": ("conv_bias", False),
    "num_conv_pos_embeddings": ("conv_pos", 128),
    "num_conv_pos_embedding_groups": ("conv_pos_groups", 16),
    "hidden_dropout": ("dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.1),
    "activation_dropout": ("activation_dropout", 0.0),
    "feat_proj_dropout": ("dropout_input", 0.0),
}
_WAVLM_SETTINGS = {
    "num_buckets": ("num_buckets", 320),
    "max_bucket_distance": ("max_distance", 1280),
}
_DEFAULT_CONVOLUTIONS = "[(512, 10, 5)] + [(512, 3, 2)] * 4 + [(512, 2, 2)] * 2"
_ONLY_SUPPORTED = {
    "activation_fn": "gelu",
    "layer_type": "transformer",
    "pos_conv_depth": 1,
    "conv_pos_batch_norm": False,
    "quantize_input": False,
    "sample_rate": SAMPLE_RATE,
}
# The rest of a checkpoint serves its pretraining or CTC loss.
_ENCODER_PARTS = ("feature_extractor.", "layer_norm.", "post_extract_proj.", "encoder.")
_RENAMES = [
    (r"(conv_layers\.\d+)\.0\.", r"\1.conv."),
    (r"(conv_layers\.\d+)\.2(\.1)?\.", r"\1.layer_norm."),
    (r"^layer_norm", "feature_projection.layer_norm"),
    (r"^post_extract_proj", "feature_projection.projection"),
    (r"pos_conv\.0", "pos_conv_embed.conv"),
    (r"weight_g$", "parametrizations.weight.original0"),
    (r"weight_v$", "parametrizations.weight.original1"),
    (r"self_attn_layer_norm", "layer_norm"),
    (r"self_attn", "attention"),
    (r"fc1", "feed_forward.intermediate_dense"),
    (r"fc2", "feed_forward.output_dense"),
    (r"grep_linear", "gru_rel_pos_linear"),
    (r"grep_a", "gru_rel_pos_const"),
    (r"relative_attention_bias", "rel_attn_embed"),
]


def build_encoder(path: Path) -> PackedWav2Vec2:
    settings, weights = _contents(path)
    for key, supported in _ONLY_SUPPORTED.items():
        if settings.get(key, supported) != supported:
            raise UserError(
                f"{path} has {key}={settings[key]}, and fairseq: reads only {key}={supported}. "
                "Load it through s3prl: or a plugin."
            )
    try:
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(_config(settings))
    except (SyntaxError, TypeError, ValueError) as error:
        raise UserError(f"{path} has settings that cannot be used: {error}") from error
    model.load_state_dict(_converted_weights(weights, model, path), assign=True)
    return PackedWav2Vec2(model, bool(settings.get("normalize")), _LAYER_NORM_EPSILON)


def _contents(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The model's and the task's settings in one mapping, and the weights."""
    saved = read_checkpoint(path)
    saved = saved if isinstance(saved, dict) else {}
    weights = saved.get("model_weight", saved.get("model"))
    config = saved.get("cfg") or saved.get("args")
    if "model_cfg" in saved:
        config = {"model": saved["model_cfg"], "task": saved.get("task_cfg")}
    if not isinstance(weights, dict) or not isinstance(config := as_plain(config), dict):
        raise UserError(
            f"{path} lacks a model's weights or its settings. fairseq: reads what fairseq, s3prl's "
            "converter or WavLM's authors save; for a transformers folder, use hf:."
        )
    settings = _flat(config)
    if any(key.startswith(_FINETUNED_PREFIX) for key in weights):
        if not isinstance(settings.get("w2v_args"), dict):
            raise UserError(
                f"{path} is finetuned but lacks w2v_args, the pretrained model's settings. "
                "Load and save it once with fairseq, which adds them."
            )
        normalisation = {key: settings[key] for key in ("normalize",) if key in settings}
        settings = _flat(settings["w2v_args"]) | normalisation
        weights = {key.removeprefix(_FINETUNED_PREFIX): item for key, item in weights.items()}
    return settings, weights


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    if isinstance(config.get("model"), dict):
        task = config.get("task")
        config = config["model"] | (task if isinstance(task, dict) else {})
    # What is left of omegaconf's references points at the task, whose values have just won.
    return {
        key: value
        for key, value in config.items()
        if value is not None and not (isinstance(value, str) and value.startswith(("${", "???")))
    }


def _config(settings: dict[str, Any]) -> Any:
    is_wavlm = bool(settings.get("relative_position_embedding"))
    names = _SETTINGS | (_WAVLM_SETTINGS if is_wavlm else {})
    written = str(settings.get("conv_feature_layers", _DEFAULT_CONVOLUTIONS)).strip()
    widths, kernels, strides = zip(*_evaluate(ast.parse(written, mode="eval").body), strict=True)
    # HuBERT's encoder is wav2vec2's; only their losses differ.
    return transformers.AutoConfig.for_model(
        "wavlm" if is_wavlm else "wav2vec2",
        **{ours: type(usual)(settings.get(key, usual)) for ours, (key, usual) in names.items()},
        conv_dim=widths,
        conv_kernel=kernels,
        conv_stride=strides,
        feat_extract_norm="layer" if settings.get("extractor_mode") == "layer_norm" else "group",
        layerdrop=0.0,
        mask_time_prob=0.0,
    )


def _evaluate(node: ast.expr) -> Any:
    """Lists joined by + and repeated by *, which fairseq itself hands to `eval`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult):
        left, right = _evaluate(node.left), _evaluate(node.right)
        return left + right if isinstance(node.op, ast.Add) else left * right
    return ast.literal_eval(node)


def _converted_weights(weights: dict[str, Tensor], model: Any, path: Path) -> dict[str, Tensor]:
    """The encoder's weights under transformers' names: all that it needs, and nothing else."""
    renamed = {}
    for key, weight in weights.items():
        if key.startswith(_ENCODER_PARTS) and isinstance(weight, Tensor):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            renamed[key] = weight.to(torch.float32, copy=True)
    if (width := model.config.hidden_size) == model.config.conv_dim[-1]:
        # fairseq has no projection between equal widths.
        renamed.setdefault("feature_projection.projection.weight", torch.eye(width))
        renamed.setdefault("feature_projection.projection.bias", torch.zeros(width))

    needed = model.state_dict()
    faults = [f"{key} is missing" for key in needed if key not in renamed]
    for key, weight in renamed.items():
        if key not in needed:
            faults.append(f"{key} has no place in the model")
        elif weight.shape != needed[key].shape:
            faults.append(f"{key} is {tuple(weight.shape)}, not {tuple(needed[key].shape)}")
    if faults:
        raise UserError.listing(
            f"The weights in {path} do not fit its settings",
            faults,
            "Use a whole HuBERT, wav2vec2 or WavLM checkpoint, or wrap this model in a plugin.",
        )
    return renamed
