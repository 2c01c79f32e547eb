"""The buffers of a step that XLA compiles whole, and whose memory it plans ahead."""

from collections.abc import Iterator

from meshplan.cost.operations import BOTTOM_LAYER, EMBEDDING, HEAD, LOSS, TOP_LAYER, Buffer
from meshplan.cost.rank import Rank
from meshplan.cost.sharding import reduces_by_layer, regathers
from meshplan.cost.sharding_memory import COPIES, REDUCING
from meshplan.cost.tree import some


def whole_graph_buffers(rank: Rank) -> Iterator[Buffer]:
    jobs = rank.jobs
    if not some(compiled := jobs.runtime.whole_graph & (jobs.layout.pp == 1)):
        return
    gathers, reduces, share = (
        compiled & regathers(jobs),
        compiled & reduces_by_layer(jobs),
        rank.k["whole_graph_buffers"],
    )
    yield Buffer(COPIES, gathers * rank.table("gathered"), (LOSS, HEAD, EMBEDDING))
    yield Buffer(COPIES, gathers * share * 2 * rank.layer("gathered"), (TOP_LAYER, BOTTOM_LAYER))
    yield Buffer(REDUCING, reduces * share * rank.layer("wire"), (TOP_LAYER, BOTTOM_LAYER))
    yield Buffer(
        "the embedding's gradient",
        compiled * (rank.table("fresh") + reduces * rank.table("wire")),
        (EMBEDDING,),
    )
