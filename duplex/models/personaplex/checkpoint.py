"""Finds a model's files: in a folder, on the hub, or nowhere for a seeded one."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from duplex.errors import DuplexError
from duplex.models.applicable import check_named_files
from duplex.models.personaplex import seeded
from duplex.models.personaplex.geometry import ConfigFile, Geometry, MimiGeometry, read_geometry, read_mimi_geometry
from duplex.models.personaplex.lora_files import (
    ADAPTER_FILE,
    CONFIG_FILE,
    MERGED_FILE,
    Adapter,
    Merged,
    SavedAdapter,
    find_adapter,
)
from duplex.models.personaplex.repository import Folder, HubRepository, NoFiles, Repository
from duplex.models.personaplex.transformers_mimi import TransformersMimiFile, read_transformers_geometry
from duplex.models.personaplex.weights import Source, WeightFile
from duplex.options import EngineOptions
from duplex.system.hub import is_hub_name

LM_FILE = "model.safetensors"
MIMI_FILE = "tokenizer-e351c8d8-checkpoint125.safetensors"
TOKENIZER_FILE = "tokenizer_spm_32k_3.model"
PARROT = Path(__file__).with_name("parrot")  # a trained miniature, which comes with the package

log = logging.getLogger("duplex")


@dataclass(frozen=True)
class Checkpoint:
    geometry: Geometry
    lm: Source
    mimi: Source
    tokenizer: Path
    voices: Path | None  # a folder or an archive
    is_seeded: bool = False
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # that a call may pick

    def merged(self, saved: SavedAdapter | None) -> "Checkpoint":
        return dataclasses.replace(self, lm=Merged(self.lm, Adapter(saved, self.geometry))) if saved else self


class CodecWeights(NamedTuple):
    geometry: MimiGeometry
    weights: Source


def find_checkpoint(name: str, options: EngineOptions) -> Checkpoint:
    check_named_files(options)
    if name in options.lora:
        raise DuplexError("invalid_option", f"{name} is the model's own name. Give the adapter another.")
    saved = {adapter: find_adapter(place) for adapter, place in options.lora.items()}
    merge = find_adapter(options.lora_weight) if options.lora_weight else None
    if merge and options.config_path:
        merge.config = ConfigFile(options.config_path)
    checkpoint = _base_checkpoint(name, options, merge)
    adapters = {adapter: Adapter(files, checkpoint.geometry) for adapter, files in saved.items()}
    return dataclasses.replace(checkpoint, adapters=adapters)


def _base_checkpoint(name: str, options: EngineOptions, merge: SavedAdapter | None) -> Checkpoint:
    if name in seeded.GEOMETRIES:
        if options.config_path and not merge:
            log.warning("config_path has no effect: %s has sizes of its own.", name)
        return _seeded_checkpoint(name, options).merged(merge)
    repository = Folder(PARROT, name) if name == PARROT.name else _open_repository(name)
    if repository is None:
        raise DuplexError(
            "unknown_model",
            f"{name!r} is not a folder, a hub name such as nvidia/personaplex-7b-v1, "
            f"or one of {', '.join([PARROT.name, *seeded.GEOMETRIES])}.",
        )
    if isinstance(repository, HubRepository) and options.tokenizer and options.lm_weights and options.mimi_weights:
        log.warning("The tokenizer and both weight files were given, so no config or voice is read from %s.", name)
        repository = NoFiles(name)
    return _stored_checkpoint(repository, options, merge)


def find_codec(name: str, expected: MimiGeometry) -> CodecWeights:
    """Mimi from a file, a folder or the hub. `expected` has the sizes of the codec that it replaces."""
    repository = _open_repository(name)
    if repository is None:
        return _open_codec(Path(name).expanduser(), expected)
    config = ConfigFile(repository.optional(CONFIG_FILE))
    if config.model_type == "mimi":
        geometry = read_transformers_geometry(config)
        return CodecWeights(geometry, TransformersMimiFile(repository.required(LM_FILE), geometry))
    file = repository.required(config.file_name("mimi_name") or MIMI_FILE)
    return _open_codec(file, _configured_mimi(repository, config) or expected)


def _open_repository(name: str) -> Repository | None:
    path = Path(name).expanduser()
    if path.is_dir():
        return Folder(path)
    if is_hub_name(name) and not path.exists():
        return HubRepository(name, (CONFIG_FILE, LM_FILE, MIMI_FILE))
    return None


def _seeded_checkpoint(name: str, options: EngineOptions) -> Checkpoint:
    geometry = seeded.GEOMETRIES[name]
    lm = WeightFile(options.lm_weights) if options.lm_weights else seeded.SeededSource(on_device=name == "seeded:7b")
    codec = CodecWeights(geometry.mimi, seeded.SeededSource())
    if options.mimi_weights:
        codec = find_codec(options.mimi_weights, geometry.mimi)
    geometry = dataclasses.replace(geometry, mimi=codec.geometry)
    tokenizer = options.tokenizer or seeded.TOKENIZER
    return Checkpoint(geometry, lm, codec.weights, tokenizer, options.voices, is_seeded=True)


def _stored_checkpoint(repository: Repository, options: EngineOptions, merge: SavedAdapter | None) -> Checkpoint:
    # Small files come first, so that a refusal arrives before a 17 GB download.
    config = ConfigFile(options.config_path or repository.optional(CONFIG_FILE))
    if merge and "lora_scaling" not in merge.config.keys and "lora_scaling" in config.keys:
        merge.config = config  # where Moshi's server reads it
    if not merge and not options.lm_weights and (own := config.file_name("lora_name")):
        merge = SavedAdapter(repository.required(own, "--lora-weight"), config)
    if not (merge or options.lora or options.lm_weights):
        _refuse_bare_adapter(repository, config)
    mimi_geometry = _configured_mimi(repository, config) or MimiGeometry()
    read_geometry(config, mimi_geometry, stores_user_steps=False)
    tokenizer = options.tokenizer or repository.required(
        config.file_name("tokenizer_name") or TOKENIZER_FILE, "--tokenizer"
    )
    if options.mimi_weights:
        codec = find_codec(options.mimi_weights, mimi_geometry)
    else:
        file = repository.required(config.file_name("mimi_name") or MIMI_FILE, "--mimi-weights")
        codec = _open_codec(file, mimi_geometry)

    lm = WeightFile(options.lm_weights or _lm_file(repository, config, adapted=bool(merge or options.lora)))
    geometry = read_geometry(config, codec.geometry, stores_user_steps="linears.8.weight" in lm.shapes)
    if not geometry.takes_persona:
        if options.voices:
            log.warning("voices has no effect: %s has one fixed voice.", repository.name)
        return Checkpoint(geometry, lm, codec.weights, tokenizer, voices=None).merged(merge)
    return Checkpoint(geometry, lm, codec.weights, tokenizer, options.voices or repository.voices()).merged(merge)


def _refuse_bare_adapter(repository: Repository, config: ConfigFile) -> None:
    """Serving whatever base weights lie beside an adapter would quietly leave the adapter out."""
    if config.keys.get("lora") and not repository.optional(MERGED_FILE) and repository.optional(ADAPTER_FILE):
        raise DuplexError(
            "invalid_model",
            f"{repository.name} holds a LoRA adapter ({ADAPTER_FILE}). Pass the model that it was trained on as "
            f"--model, and add --lora NAME={repository.name} or --lora-weight {repository.name}.",
        )


def _lm_file(repository: Repository, config: ConfigFile, adapted: bool) -> Path:
    """`"lora": true` only records how a model was trained. What matters is whether the adapter was merged."""
    named = config.file_name("moshi_name")
    if not named and "lora" in config.keys:  # moshi-finetune always writes this key
        for file in (MERGED_FILE,) if config.keys["lora"] and not adapted else (LM_FILE, MERGED_FILE):
            if path := repository.optional(file):
                return path
    return repository.required(named or LM_FILE, "--lm-weights")


def _configured_mimi(repository: Repository, config: ConfigFile) -> MimiGeometry | None:
    name = config.file_name("mimi_config_name")
    return read_mimi_geometry(ConfigFile(repository.required(name))) if name else None


def _open_codec(path: Path, expected: MimiGeometry) -> CodecWeights:
    """A weight file does not store its head count or its window. One of an unexpected width has the published ones."""
    file = WeightFile(path)
    downsample = file.shapes.get("downsample.conv.conv.conv.weight") or file.shapes.get("downsample.conv.weight")
    if not downsample:
        raise DuplexError("invalid_model", f"{path} does not hold Mimi, in Kyutai's layout or in transformers'.")
    geometry = MimiGeometry() if expected.transformer.dim != downsample[0] else expected
    if "downsample.conv.weight" not in file.shapes:
        return CodecWeights(geometry, file)
    beside = path.with_name(CONFIG_FILE)
    if beside.is_file() and (config := ConfigFile(beside)).model_type == "mimi":
        geometry = read_transformers_geometry(config)
    return CodecWeights(geometry, TransformersMimiFile(path, geometry))
