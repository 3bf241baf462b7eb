import pathlib

import jfsm
from tests.test_docs import blocks
from tests.tunix import toys

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "tunix.md"


def test_the_python_blocks_of_the_page_run(monkeypatch, capsys):
    monkeypatch.setattr(jfsm, "load", lambda name, mesh: toys.decoder(mesh))
    names = {}
    for block in blocks(PAGE, "python"):
        exec(compile(block, str(PAGE), "exec"), names)
    assert names["engine"].actor_trainer.train_steps == 2
    assert capsys.readouterr().out.split()[-1].isdigit()
