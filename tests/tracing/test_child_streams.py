"""Every child process draws numbers of its own, which the parent's seed repeats."""

import json

import pytest
from support import run_python
from tiers import mostly_slow

LOADER = """
import json, sys
import torch
import eingrad as eg

eg.manual_seed(5)  # a spawned worker runs this line too

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, k):
        return eg.rand(1).item()

def epochs(seed):
    eg.manual_seed(seed)
    loader = torch.utils.data.DataLoader(Noise(), num_workers=2, multiprocessing_context=sys.argv[1])
    return [x.item() for _ in range(2) for x in loader]

if __name__ == "__main__":
    print(json.dumps([epochs(0), epochs(0), epochs(1)]))
"""
FORKS = """
import json, multiprocessing, os, sys
import eingrad as eg

def draw(pipe):
    pipe.send(eg.rand(1).item())

def in_child(method):
    ours, theirs = multiprocessing.Pipe()
    if method != "os.fork":
        multiprocessing.get_context(method).Process(target=draw, args=(theirs,)).start()
    elif not os.fork():
        os._exit(draw(theirs) or 0)
    theirs.close()
    return ours.recv()

eg.manual_seed(0)
if __name__ == "__main__":
    alone = eg.rand(1).item()
    eg.manual_seed(0)
    first = in_child(sys.argv[1])
    eg.save_checkpoint("saved")
    second, own = in_child(sys.argv[1]), eg.rand(1).item()
    eg.load_checkpoint("saved")
    print(json.dumps([alone, first, second, own, in_child(sys.argv[1])]))
"""


@pytest.mark.bulk
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_data_loader_workers(method, tmp_path):
    (tmp_path / "script.py").write_text(LOADER)
    first, again, other = json.loads(run_python(tmp_path / "script.py", method))
    assert first == again and len({*first, *other}) == 16


@pytest.mark.parametrize(
    "method",
    [*mostly_slow(["os.fork", "spawn"], 2), pytest.param("forkserver", marks=pytest.mark.slow)],
)
def test_children_leave_the_parents_stream_alone_and_resume(method, tmp_path):
    (tmp_path / "script.py").write_text(FORKS)
    alone, first, second, own, resumed = json.loads(run_python("script.py", method, cwd=tmp_path))
    assert (own, resumed) == (alone, second) and len({own, first, second}) == 3
