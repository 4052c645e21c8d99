import json
import re
import sys

import diffrax
import equinox as eqx
import jax
import numpy as np
import pytest
from cases import EULER, FLOW, approx, gaussian
from oracles import assert_admissible, worst_rate

import jaxcontract as jc
from jaxcontract._command.arguments import make_parser
from jaxcontract.experiments import RECIPES, load, save

FLOW_FLAGS = ("--min-slope", 0.1, "--flow", "--delta", "-2e-1")


def test_train_check_and_evaluate(command, tmp_path):
    status, out, err = command(
        "train", "--out", "run", "--epochs", 20, "--delta", -0.1, "--seed", 3
    )
    assert status == 0 and "20/20" in err and out.count("proved:") == 2
    assert float(re.search(r"clean accuracy +([\d.]+)", out)[1]) > 90
    model = load("run")
    assert model.blocks[0].weight.constraint.delta == -0.1
    assert float(re.search(r"Lipschitz bound +([\d.]+)", out)[1]) >= jc.lipschitz_bound(model)

    status, _, err = command("train", "--out", "run")
    assert status == 2 and "overwrite" in err
    status, out, _ = command("check", "run", "--json")
    assert status == 0 and json.loads(out)["status"] == "proved"
    assert command("check", "run", "--delta", 0)[0] == 2

    status, out, _ = command("evaluate", "run", "--json")
    tables = json.loads(out)
    assert status == 0 and (tmp_path / "run" / "accuracy.png").stat().st_size > 5000
    for table in tables.values():
        assert np.all(np.array(table["certified"]) <= table["pgd"]) and table["certified"][1] > 0
    assert np.all(np.array(tables["linf"]["pgd"]) <= tables["linf"]["fgsm"])
    assert f"{tables['l2']['pgd'][0]:.2f}" in command("evaluate", "run")[1]

    images, labels = np.zeros((4, 3), np.uint8), np.arange(4) % 2
    np.savez("small.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    status, _, err = command("evaluate", "run", "--data", "small.npz")
    assert status == 2 and "takes 64 values" in err


def test_check_refutes_an_edited_model(command):
    block = jc.NeuralODE(6, key=jax.random.key(0))
    path = save("edited.npz", eqx.tree_at(lambda b: b.weight.matrix, block, -block.weight.matrix))
    status, out, _ = command("check", path)
    assert status == 1 and "refuted" in out


def test_check_says_what_its_proof_leaves_out(command):
    key = jax.random.key(0)
    status, out, _ = command("check", save("free.npz", jc.Classifier(4, 2, delta=None, key=key)))
    assert status == 3 and re.search(r"blocks\[0\].weight +unconstrained", out)
    block = jc.NeuralODE(6, solver=diffrax.Tsit5(), key=key)
    status, out, _ = command("check", save("flow.npz", block))
    assert status == 0 and "proved for the exact flow" in out


def test_a_long_witness_is_cut_short(command):
    np.save("a.npy", gaussian(15, 15))
    status, out, _ = command("check", "a.npy", *FLOW_FLAGS)
    assert status == 1 and "--json gives all 15" in out and max(map(len, out.split("\n"))) < 120


def test_a_crash_is_not_a_refutation(command, monkeypatch):
    monkeypatch.setattr("jaxcontract._command.check.run", lambda args: 1 / 0)
    assert command("check", "a.npy")[0] == 4


def test_project_then_check(command):
    np.savetxt("a.csv", gaussian(6, 6), delimiter=";", header="a;b;c;d;e;f", comments="")
    status, out, _ = command("check", "a.csv", *FLOW_FLAGS, "--json")
    verdict = json.loads(out)
    assert status == 1 and verdict["lower"] == approx(worst_rate(gaussian(6, 6), FLOW))
    assert "witness" in command("check", "a.csv", *FLOW_FLAGS)[1]

    assert command("project", "a.csv", "--out", "b.txt", *FLOW_FLAGS)[0] == 0
    assert_admissible(np.loadtxt("b.txt"), FLOW)
    assert command("check", "b.txt", *FLOW_FLAGS)[0] == 0
    euler = ("--out", "b.txt", "--min-slope", 0.1, "--euler-step", 0.1, "--delta", -0.2)
    assert "--force" in command("project", "a.csv", *euler)[2]
    assert command("project", "a.csv", *euler, "--force")[0] == 0
    assert_admissible(np.loadtxt("b.txt"), EULER)


def test_check_exits_3_when_unknown(command):
    matrix = gaussian(15, 15, seed=2) - 4 * np.eye(15)
    np.save("a.npy", matrix)
    between = (worst_rate(matrix, FLOW) + jc.verify(matrix, FLOW).upper) / 2
    assert command("check", "a.npy", "--min-slope", 0.1, "--flow", "--delta", between)[0] == 3


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("check", "a.npy"), "--min-slope"),
        (("check", "a.npy", "--min-slope", 0.1), "--flow"),
        (("check", "a.npy", "--min-slope", 0, "--flow"), "degenerate"),
        (("check", "missing.npy", *FLOW_FLAGS), "no such file"),
        (("check", "."), "no such model"),
        (("project", "a.npy", "--out", "b.xlsx", *FLOW_FLAGS), "cannot write this format"),
        (("train", "--epochs", 0), "epochs must be a positive"),
        (("train", "--delta", -5), "empty"),
        (("train", "--recipe", "certified", "--delta", -1), "delta must be 0"),
        (("train", "--seed", -1), "seed must be"),
        (("train", "--out", "a.npy/run"), "a file is in its way"),
        (("train", "--data", "no/such/folder"), "no such file"),
    ],
)
def test_errors_are_one_line(command, args, message):
    np.save("a.npy", np.eye(2))
    status, out, err = command(*args)
    assert status == 2 and not out and message in err and err.count("\n") == 1


def test_train_names_the_missing_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert "[experiments]" in command("train")[2]


def test_the_command_keeps_its_compiled_programs(python, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    np.save(tmp_path / "a.npy", -5 * np.eye(2))
    program = "from jaxcontract._command import main; raise SystemExit(main())"
    result = python(program, "check", tmp_path / "a.npy", *FLOW_FLAGS)
    assert result.returncode == 0 and any((tmp_path / "jaxcontract").glob("*-cache"))


def test_every_recipe_can_be_named():
    assert all(
        make_parser().parse_args(["train", "--recipe", name]).recipe == name for name in RECIPES
    )
