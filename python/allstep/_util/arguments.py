from allstep import _core


def require_group(first_argument: object, usage: str) -> None:
    if not isinstance(first_argument, _core.Group):
        given = "nothing" if first_argument is None else f"a {type(first_argument).__name__}"
        raise TypeError(
            f"write {usage}: the first argument is the group that "
            f"allstep.Group.from_environment() returns, not {given}"
        )
