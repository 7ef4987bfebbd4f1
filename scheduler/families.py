"""Name families, which stand for subsystems: a cut alphabetical walk loses them whole."""


def family(name: bytes) -> bytes:
    """`mesh-voice-say` and `mesh-voice` are both in `mesh-voice-*`. One word is its own family."""
    words = name.split(b"-", 2)
    return name if len(words) == 1 else b"-".join([*words[:2], b"*"])
