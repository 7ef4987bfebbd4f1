"""Run in place of the suite where fanotify cannot mark the watched folder."""

import pytest


@pytest.mark.parametrize("backend", ["auto", "ebpf", "fanotify"])
def test_subvolume_is_refused_before_any_tool_runs(box, backend):
    box.tool("mesh-tool", 'touch "$BOX/ran"')
    result = box.sweep(backend=backend)
    assert result.code == 2, result
    assert f"fanotify cannot watch {box.mesh}" in result.err
    assert "btrfs subvolume" in result.err
    assert "Traceback" not in result.err
    assert not (box.root / "ran").exists()
