"""Which files of a Hugging Face repository an id such as `owner/name:Q4_K_M` means."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ktconvert.sources.gguf_names import GgufSet, model_sets, with_tag
from ktconvert.sources.hub.repository import Repository
from ktconvert.sources.locate import HubId, Location, source_name
from ktconvert.sources.metadata import METADATA_FILES, read_model
from ktconvert.sources.safetensors.quantization import read_schemes
from ktconvert.sources.safetensors.shards import INDEX_FILE, read_index
from ktconvert.sources.wording import listed
from ktformats.errors import InputError


@dataclass(frozen=True)
class HubModel:
    repository: Repository
    name: str
    format: str
    weights: list[str]
    small_files: list[str]  # Already fetched.

    @property
    def download_bytes(self) -> int:
        return self.repository.bytes_to_fetch(self.weights)

    @property
    def hashes(self) -> list[str]:
        """Identifies the files' contents without a download. Offline, only the commit is known."""
        files, commit = self.repository.files, self.repository.commit
        return [f"{files[n].blob or commit} {n}" for n in (*self.small_files, *self.weights)]

    def location_in(self, folder: Path) -> Location:
        path = folder / self.weights[0] if self.format == "gguf" else folder
        files, commit = self.repository.files, self.repository.commit
        sha256 = {folder / name: blob for name in self.weights if (blob := files[name].blob)}
        return Location(path, self.name, commit, self.format, self.download_bytes, sha256)

    def download(self) -> Location:
        self.repository.fetch(self.weights, show_progress=True)
        return self.location_in(self.repository.folder)


def find_model(hub_id: str) -> HubModel:
    """Lists a model's files. With no tag, safetensors come before any GGUF beside them."""
    name, revision, tag = HubId.parse(hub_id)
    repository = Repository(name, revision)
    sets = model_sets(repository.files)
    present = [f for f in repository.files if f.endswith(".safetensors") and "/" not in f]
    if tag or (sets and not present):
        weights = list(_choose(repository, sets, tag).files)
        model = HubModel(repository, source_name(hub_id), "gguf", weights, [])
    else:
        small = [file for file in (*METADATA_FILES, INDEX_FILE) if file in repository.files]
        repository.fetch(small)
        read_model(repository.folder)  # Refuses an unknown architecture before the large files.
        read_schemes(repository.folder)
        model = HubModel(repository, name, "safetensors", _shards(repository, present), small)
    if missing := [file for file in model.weights if file not in repository.files]:
        raise InputError(f"{_subject(repository)} lacks {listed(missing)}. {_fix(repository)}")
    return model


def fetch_config(hub_id: str) -> Path:
    """The folder of a model's config and tokenizer, without its weights."""
    repository = Repository(*HubId.parse(hub_id)[:2])
    repository.fetch(METADATA_FILES)
    return repository.folder


def _shards(repository: Repository, present: list[str]) -> list[str]:
    if INDEX_FILE in repository.files:
        indexed = set(read_index(repository.folder).values())
        # Merging shards into one file often leaves their index behind.
        if "model.safetensors" not in present or indexed & repository.files.keys():
            return sorted(indexed)
    return [file for file in present if file.startswith("model")] or present


def _choose(repository: Repository, sets: list[GgufSet], tag: str) -> GgufSet:
    if not sets:
        fix = _fix(repository) if repository.offline else f"Leave out :{tag} for its safetensors."
        raise InputError(f"{_subject(repository)} holds no GGUF. {fix}")
    matching = _named(sets, tag) if tag else sets
    if len(matching) == 1:
        return matching[0]
    offered = matching or sets
    tags = [_shortest_name(sets, each) for each in offered]
    cause = "holds several GGUFs" if matching else f"has no {tag}, only"
    raise InputError(
        f"{_subject(repository)} {cause}: {listed(tags, 60)}. "
        f"Name one, as in {repository.name}:{'Q4_K_M' if 'Q4_K_M' in tags else tags[0]}."
    )


def _folder(each: GgufSet) -> str:
    return PurePosixPath(each.stem).parent.name


def _named(sets: list[GgufSet], tag: str) -> list[GgufSet]:
    """A folder tells apart two recipes that end in one type, such as IQ2_KS and smol-IQ2_KS."""
    tagged = with_tag(sets, tag)
    in_folder = [each for each in tagged or sets if _folder(each).lower() == tag.lower()]
    return in_folder or tagged


def _shortest_name(sets: list[GgufSet], each: GgufSet) -> str:
    names = filter(None, (each.tag, _folder(each)))
    return next((name for name in names if _named(sets, name) == [each]), each.stem)


def _subject(repository: Repository) -> str:
    if repository.offline:
        return f"The hub cannot be reached, and the cached copy of {repository.name}"
    return repository.name


def _fix(repository: Repository) -> str:
    return "Check the network." if repository.offline else "Choose another upload of the model."
