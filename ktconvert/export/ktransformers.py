"""The targets kt-int8 and kt-int4, whose routed experts stock KTransformers loads."""

from ktconvert.targets import KT_NUMA_NODES, TARGETS
from ktformats.codecs import Codec, KtInt4, KtInt8, settable
from ktformats.errors import InputError
from ktformats.files import is_count
from ktformats.groups import Grouping
from ktformats.storage import Storage
from ktrt.ops import Weight


def is_target(target: str) -> bool:
    return TARGETS[target].layout == "kt"


def parse_numa_nodes(given: int | None, target: str) -> int:
    if given is None:
        return KT_NUMA_NODES
    if not is_target(target):
        raise InputError(
            f"--numa-nodes is for kt-int8 and kt-int4. Leave it out: {target} suits any machine."
        )
    if not is_count(given, 1):
        raise InputError(f"--numa-nodes must be a whole number, 1 or more, not {given!r}.")
    return given


def expert_storage(weight: Weight, codec: type[Codec], target: str, nodes: int) -> Storage:
    if codec is not settable()[TARGETS[target].expert]:
        raise InputError(
            "KTransformers loads all routed experts in one encoding. Leave them out of --set"
        )
    down = weight.name.endswith(".down")
    hidden, width = weight.shape[1:] if down else weight.shape[:0:-1]
    unit = 512 // codec.bits
    if hidden % unit or width % (unit * nodes):
        fitting = [str(count) for count in range(1, 9) if width % (unit * count) == 0]
        fix = f"--numa-nodes {' or '.join(fitting)}" if fitting and not hidden % unit else None
        raise InputError(
            f"for {target}, KTransformers needs the model's width, {hidden}, and each of {nodes} "
            f"NUMA nodes' share of an expert's width, {width}, to be multiples of {unit}. "
            f"Use {fix or 'another target'}"
        )
    grouping = Grouping(width // nodes if down else hidden, "f32", "centre")
    own = KtInt4 if codec.bits == 4 else KtInt8
    return Storage(weight.shape, own.encoding, "none", "kt", grouping, nodes)


def advice(target: str, nodes: int) -> str:
    return (
        "Give it to KTransformers as --kt-weight-path, with --kt-method "
        f"{target.replace('kt-', 'amx').upper()} --kt-threadpool-count {nodes}."
    )
