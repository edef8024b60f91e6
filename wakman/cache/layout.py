"""The cache groups that share one pool. A request holds a chain of blocks in each."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from wakman.errors import WakmanError, unknown, whole_number

MAX_GROUPS = 64
KINDS = ("full", "window", "chunked", "draft_window", "state")


class Group(NamedTuple):
    """One of vLLM's KV cache groups: the layers that share a block table."""

    kind: str
    """`full` attention, a sliding `window`, `chunked` local attention, the `draft_window` of
    DFlash, or the `state` of Mamba, GDN or KDA layers."""
    block_size: int
    """The tokens in one of the group's blocks."""
    window_tokens: int = 0
    """The length of a window, or of a chunk of local attention."""
    checkpoints: bool = False
    """Whether a prefill can save a state in mid-chunk, so that no chunk has to end at a block."""


class Layout(NamedTuple):
    """A model's KV cache groups, all with the traffic's block size.

    The default is one group with full attention. Groups with full attention are numbered before
    those with a sliding window. `plan_layout` describes any other cache.
    """

    full_groups: int = 1
    """The number of groups with full attention, at least 1."""
    window_groups: int = 0
    """The number of groups with a sliding window."""
    window_tokens: int = 0
    """The length of that window, at least 2 if there are window groups."""
    dense: bool = False
    """Whether a window group caches every block. By default vLLM caches just the windows that end
    a prompt, or that end a prefix which the full groups had and the window groups lacked."""


class PlannedLayout(Layout):
    """A model's own `groups`, in vLLM's order. The inherited fields count a state as a window."""

    groups: tuple[Group, ...]

    def __new__(cls, groups: tuple[Group, ...], dense: bool = False) -> "PlannedLayout":
        full = sum(group.kind == "full" for group in groups)
        longest = max(group.window_tokens for group in groups)
        layout = super().__new__(cls, full, len(groups) - full, longest, dense)
        layout.groups = groups
        return layout

    @property
    def block_size(self) -> int:
        """The anchor group's block size, in which traffic and policies count."""
        return self.groups[numbering(self.groups)[0]].block_size

    def _replace(self, **changes: Any) -> "PlannedLayout":
        return PlannedLayout(**dict[str, Any](groups=self.groups, dense=self.dense) | changes)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.groups, self.dense

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlannedLayout) and self.__getnewargs__() == other.__getnewargs__()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.__getnewargs__())

    def __repr__(self) -> str:
        return f"PlannedLayout({self.groups}, dense={self.dense})"


FULL = Layout()


def make_layout(
    full_groups: int,
    window_groups: int,
    window_tokens: int,
    dense: bool,
    groups: Iterable[Group | Mapping[str, Any]] | None = None,
) -> Layout:
    """Return a checked layout, with the types that numba expects. `groups` override the counts."""
    if groups is not None:
        return plan_layout(groups, dense)
    for name, value in zip(
        Layout._fields, (full_groups, window_groups, window_tokens), strict=False
    ):
        if not isinstance(value, Real) or value % 1:
            raise WakmanError(f"cache.{name} must be a whole number, not {value!r}")
    if not (full_groups > 0 <= window_groups and full_groups + window_groups <= MAX_GROUPS):
        raise WakmanError(f"a cache needs a full group, and can have {MAX_GROUPS} groups in all")
    if not window_groups:
        return Layout(int(full_groups))
    if not 1 < window_tokens < 2**31:
        raise WakmanError(f"cache.window_tokens must be 2 or more, not {window_tokens}")
    return Layout(int(full_groups), int(window_groups), int(window_tokens), bool(dense))


def plan_layout(groups: Iterable[Group | Mapping[str, Any]], dense: bool = False) -> Layout:
    """Build the layout of any model's KV cache from its groups.

    Args:
        groups: From 1 to 64 `Group`s, or mappings of their fields, in vLLM's order.
        dense: Whether window and state groups cache every block, as in `Layout`.

    Returns:
        A layout for an environment or for `replay`, which is a plain `Layout` if one can describe
        the groups.

    Raises:
        WakmanError: If a group is malformed, or the groups' block sizes cannot be combined.
    """
    try:
        checked = tuple(_checked(Group(**g) if isinstance(g, Mapping) else g) for g in groups)
    except (TypeError, AttributeError):
        raise WakmanError(
            f"cache.groups must be a list, and each of them have {', '.join(Group._fields[:2])}, "
            f"and perhaps {' or '.join(Group._fields[2:])}"
        ) from None
    if not 0 < len(checked) <= MAX_GROUPS:
        raise WakmanError(f"a cache has from 1 to {MAX_GROUPS} groups, not {len(checked)}")
    layout = PlannedLayout(checked, bool(dense))
    sizes, anchor = sorted({group.block_size for group in checked}), layout.block_size
    if any(size % anchor and anchor % size for size in sizes):
        raise WakmanError(f"the cache's blocks of {sizes} tokens do not divide each other")
    for group in checked:
        if len(sizes) > 1 and group.kind in ("state", "chunked"):
            raise WakmanError(f"beside a {group.kind} group, blocks of {sizes} tokens cannot mix")
    if groups_in(Layout(*layout), anchor) == checked and layout.full_groups:
        return make_layout(*layout)
    return layout


def checked_layout(layout: Layout) -> Layout:
    return make_layout(**fields_of(layout))


def fields_of(layout: Layout) -> dict[str, Any]:
    """Return the keywords of `make_layout`, as JSON has them."""
    if isinstance(layout, PlannedLayout):
        return layout._asdict() | {"groups": [group._asdict() for group in layout.groups]}
    return layout._asdict()


def group_count(layout: Layout) -> int:
    return layout.full_groups + layout.window_groups


def groups_in(layout: Layout, block_size: int) -> tuple[Group, ...]:
    """Return the groups in vLLM's order, all scaled so that the anchor has this block size."""
    if isinstance(layout, PlannedLayout):
        return tuple(
            group._replace(block_size=group.block_size * block_size // layout.block_size)
            for group in layout.groups
        )
    full, window = Group("full", block_size), Group("window", block_size, layout.window_tokens)
    return (full,) * layout.full_groups + (window,) * layout.window_groups


def is_alike(layout: Layout, other: Layout, block_size: int) -> bool:
    """Tell whether two layouts differ at most in the order of their groups."""
    if layout.window_groups and layout.dense != other.dense:
        return False
    return sorted(groups_in(layout, block_size)) == sorted(groups_in(other, block_size))


def tier_obstacle(layout: Layout) -> str:
    """Describe a cache for which we have no model of a CPU tier, or return an empty string."""
    groups = layout.groups if isinstance(layout, PlannedLayout) else groups_in(layout, 1)
    sizes = {group.block_size for group in groups if group.kind == "full"}
    if not sizes:
        return "a cache with no full attention"
    if min(sizes) < max(group.block_size for group in groups):
        return "a cache in which full attention has smaller blocks than another group"
    return ""


def numbering(groups: tuple[Group, ...]) -> list[int]:
    """Return the groups' indices in our order: full attention first, and then larger blocks first.

    The first group in that order is the *anchor* group.
    """
    return sorted(
        range(len(groups)), key=lambda at: (groups[at].kind != "full", -groups[at].block_size)
    )


def _checked(group: Group) -> Group:
    if group.kind not in KINDS:
        raise unknown("kind of cache group", group.kind, KINDS)
    size = whole_number("a group's block_size", group.block_size)
    window = whole_number("a group's window_tokens", group.window_tokens)
    if not 0 < size < 2**24:
        raise WakmanError(f"a group's block_size must be from 1 to {2**24 - 1:,}, not {size}")
    if not (window == 0 if group.kind in ("full", "state") else 1 < window < 2**31):
        raise WakmanError(f"a {group.kind} group cannot have window_tokens={window}")
    return Group(group.kind, size, window, bool(group.checkpoints) and group.kind == "state")
