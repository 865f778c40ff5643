import pytest
from support import assert_same

import eingrad as eg
from eingrad import nn, optim


def trainer(seed, width=3):
    eg.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.5))
    opt = optim.AdamW(model.parameters(), lr=0.1 + seed)

    @eg.jit
    def step():
        loss = model(eg.randn(8, 4)).square().mean()
        opt.step(eg.gradients(loss, opt.params))
        return loss

    return model, opt, step


def test_training_goes_on_bit_for_bit(tmp_path):
    model, opt, step = trainer(0)
    step()
    eg.save_checkpoint(tmp_path / "c", model=model, optimizer=opt, extra={"note": 1})
    expected = [step().item() for _ in range(3)]
    model, opt, step = trainer(1)
    assert eg.load_checkpoint(tmp_path / "c", model=model, optimizer=opt) == {"note": 1}
    assert [step().item() for _ in range(3)] == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_every_float_type_survives(tmp_path, dtype):
    saved, loaded = nn.Linear(3, 2, dtype=dtype), nn.Linear(3, 2, dtype=dtype)
    eg.save_checkpoint(tmp_path / "c", model=saved)
    eg.load_checkpoint(tmp_path / "c", model=loaded)
    assert_same(loaded.weight, saved.weight.numpy())


def test_a_bad_file_is_refused_by_name_and_changes_nothing(tmp_path):
    eg.save_checkpoint(tmp_path / "other", model=trainer(0, width=5)[0])
    content = (tmp_path / "other").read_bytes()
    (tmp_path / "cut").write_bytes(content[:-9])
    (tmp_path / "flipped").write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    (tmp_path / "newer").write_bytes(content.replace(b'format\\": 1', b'format\\": 9'))
    model = trainer(1)[0]
    before = model[0].weight.numpy()
    for name, cause in {
        "other": "shape",
        "cut": "damaged",
        "flipped": "damaged",
        "newer": "newer",
        "absent": "no checkpoint",
    }.items():
        with pytest.raises(eg.FileError, match=cause) as caught:
            eg.load_checkpoint(tmp_path / name, model=model)
        assert str(tmp_path / name) in str(caught.value)
    assert_same(model[0].weight, before)
