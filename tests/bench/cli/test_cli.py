import subprocess
import sys
from pathlib import Path

import pytest

import attacks
from bench.cli.main import COMMANDS, main
from bench.config.loader import list_presets, load_config
from bench.config.schema import TransferConfig
from bench.jobs.transfer.cells import build_attacks
from bench.models.released.converted import CONVERTED_MODELS
from bench.models.spec import parse_model
from bench.models.timm_loading import is_timm_id
from defenses.registry import DEFENCE_CLASSES


def load_transfer_config(*arguments):
    return load_config(TransferConfig, "transfer", arguments)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("stpes=3", "Did you mean steps?"),
        ("eps=16", "did you mean 16/255?"),
        ("eps=", "empty"),
        ("eps=nan", "not a number"),
        ("eps=1/0", "not a number"),
        ("eps=-4/255", "negative"),
        ("steps=ten", "steps"),
        ("steps=[2,2]", "twice"),
        ("svd_beta=0.5,2", "from 0 to 1"),
        (f"seed={list(range(10_001))}", "limit"),
        ("norm=l2", "needs an eps"),
        ("attacks=fia+targeted", "cannot be targeted"),
        ("limit=0", "at least 1"),
        ("devices=257", "limit of 256"),
        ("min_clean_accuracy=.nan", "min_clean_accuracy"),
        ("out=", "empty"),
        ("svd=[maybe]", "svd"),
        ("victims=[]", "empty"),
        ("victims=[a,", "not valid YAML"),
        ("wandb=cloud", "offline, online, disabled"),
        ("num_nodes=2", "MASTER_ADDR"),
        ("nonesuch", "preset (demo"),
        ("attacks=[{name: pgd, eps: 8}]", "did you mean 8/255?"),
        ("attacks=[{name: pgd, seed: x}]", "seed"),
        ("attacks=" + "[" * 5000, "nested"),
        ("out=${oc.env:HOME}", "not supported"),
        ("victims=['${oc.env:HOME}']", "not supported"),
    ],
)
def test_invalid_argument_gives_one_line_error(argument, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["transfer", argument]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("text", "eps"), [("4/255", 4 / 255), ("0.03", 0.03), ("1e-2", 0.01), ("0", 0)]
)
def test_eps_accepts_fractions_and_decimals(text, eps):
    assert build_attacks(load_transfer_config(f"eps={text}"))[0].attack.eps == eps


def test_load_config_accepts_usual_spellings():
    config = load_transfer_config(
        "demo", "attacks=pgd,ti-dim", "svd=on", "out=010", "wandb=off", "limit=None"
    )
    assert (config.attacks, config.svd, config.out) == (["pgd", "ti-dim"], [True], "010")
    assert (config.wandb, config.limit, config.sources) == ("disabled", None, ["inc-v3"])
    config = load_transfer_config(
        "norm=L2", "eps=2, 3", "seed=[010, 2]", "svd_layer=['features.10', 1.10]"
    )
    assert (config.norm, config.eps, config.seed) == ("l2", ["2", "3"], [10, 2])
    assert config.svd_layer == ["features.10", "1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", "Did you mean steps"),
        ("- a", "key: value"),
        ("", "key: value"),
        ("seed: 1\nseed: 2", "duplicate"),
    ],
)
def test_load_config_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_transfer_config(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("name", list_presets("transfer"))
def test_presets_are_valid(name):
    config = load_transfer_config(name)
    names = [entry if isinstance(entry, str) else entry["name"] for entry in config.attacks]
    assert list(dict.fromkeys(variant.name for variant in build_attacks(config))) == names
    for spec in map(parse_model, config.sources + config.victims):
        for model in (member.model for member in spec.members or [spec]):
            assert is_timm_id(model) or model in [*CONVERTED_MODELS, *DEFENCE_CLASSES]


@pytest.mark.parametrize(
    ("filename", "message"), [("20.png", "64,000,000 pixels"), ("labels.csv", "256 MB")]
)
def test_oversized_file_is_rejected(work, filename, message):
    with Path("data", filename).open("wb") as file:
        file.write(b"P6 9000 9000 255 ")
        file.truncate(257 * 2**20)
    assert message in work.run(status=2)


def test_oversized_image_without_label_row_is_ignored(work):
    (Path("data/poster.ppm")).write_bytes(b"P6 9000 9000 255 ")
    assert work.run()[0]["images"] == "10"


def test_list_names_attacks_models_and_data(capsys):
    assert main(["list"]) == 0
    output = capsys.readouterr().out
    assert all(name in output for name in [*attacks.RECIPES, "inception_v3.tv_in1k", "samples"])


@pytest.mark.parametrize("job", COMMANDS)
def test_help_does_not_import_torch(job):
    code = f"import sys, bench.cli.main as m; m.main(['{job}', '-h'])\n"
    code += "sys.exit('torch' in sys.modules)"
    assert f"usage: spillover {job}" in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("s2i-ti-dim", "gradients_per_image=200"), ("JPEG", "quality=95"), ("forest", "trees=100")],
)
def test_list_shows_default_settings_of_component(name, expected, capsys):
    assert main(["list", name]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["list"], "s2i-ti-dim"),
        (["transfer", "attacks=" + "[" * 17], "nested"),
        (["transfer", "attacks=spectrum+mifgsm"], "Did you mean mi-fgsm?"),
        (["detect", "detectors=[all,forrest]"], "Did you mean forest?"),
    ],
)
def test_list_and_name_errors_do_not_import_torch(arguments, expected):
    assert expected in run_without_importing("torch", arguments)


def test_finished_run_does_not_import_lightning(work):
    work.run()
    assert "Results:" in run_without_importing("lightning", work.build_arguments())


def test_command_prints_nothing_after_its_results(work):
    assert (
        run_without_importing("no such module", work.build_arguments())
        .splitlines()[-1]
        .startswith("Results:")
    )


def run_without_importing(module, arguments):
    code = f"import sys; from bench.cli.main import main; sys.argv[1:] = {arguments}; main()\n"
    code += f"sys.exit({module!r} in sys.modules)"
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
