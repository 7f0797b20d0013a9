"""Finding a checkpoint: in a folder, on a hub that the test serves, and in the cache."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import constants

from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.errors import StartupError
from tests.support.gguf_files import convert
from tests.support.hub import MODEL, TOKEN, serving
from tests.support.server import ServerProcess, wait_until

INDEX = "model.safetensors.index.json"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def index_of(*names):
    return json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(names)}}).encode()


NEEDED = {
    "config.json": json.dumps(CONFIG).encode(),
    "tokenizer.json": b"{}",
    "chat_template.json": b"template",
    INDEX: index_of("a.safetensors", "b.safetensors", "a.safetensors"),
    "a.safetensors": b"a" * 3000,
    "b.safetensors": b"b" * 2000,
}
UNNEEDED = {"consolidated.safetensors": b"c", "pytorch_model.bin": b"p", "onnx/model.onnx": b"o"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving(NEEDED | UNNEEDED, tmp_path / "cache", monkeypatch) as hub:
        yield hub


def find(model=MODEL, revision=None):
    return open_checkpoint(str(model), revision, lambda *_: None).folder


def assert_refused(message, *arguments):
    with pytest.raises(StartupError, match=message) as refusal:
        find(*arguments)
    assert str(refusal.value).isprintable()


def write(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def test_only_what_is_needed_is_downloaded_quietly_and_once(hub, capfd):
    progress = []
    folder = open_checkpoint(MODEL, None, lambda *figures: progress.append(figures)).folder
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == NEEDED
    assert hub.requested == set(NEEDED)
    assert progress == [(2, 5010), (10, 5010), (3010, 5010), (5010, 5010)]
    assert capfd.readouterr().err == ""
    assert open_checkpoint(MODEL, None, lambda *_: pytest.fail("downloaded again")).folder == folder


def test_a_shard_that_only_sees_images_is_not_needed(hub, monkeypatch):
    weight_map = {
        "model.language_model.norm.weight": "a.safetensors",
        "model.visual.merger.norm.weight": "a.safetensors",
        "model.visual.pos_embed.weight": "b.safetensors",
    }
    hub.files[INDEX] = json.dumps({"weight_map": weight_map}).encode()
    folder = find()
    assert hub.requested == NEEDED.keys() - {"b.safetensors"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find() == find(folder) == folder


@pytest.mark.parametrize("revision", [None, "v1"])
@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "cannot be reached"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, revision, cause):
    folder = find(MODEL, revision)
    if cause == "HF_HUB_OFFLINE":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.stop()
    assert find(MODEL, revision) == folder
    assert_refused(cause, "owner/other")
    (folder / "b.safetensors").unlink()
    assert_refused(cause, MODEL, revision)


@pytest.mark.parametrize(
    "request_", ["GET tiny", "GET config.json", "HEAD a.safetensors", "GET b.safetensors"]
)
def test_a_busy_hub_is_asked_again_a_few_times(hub, request_):
    hub.outages[request_] = 5
    assert_refused("HTTP 503. Try again later")
    assert {path.name: path.read_bytes() for path in find().iterdir()} == NEEDED


@pytest.mark.parametrize("cause", ["HTTP 503", "gpt2"])
def test_an_update_that_fails_leaves_the_cached_model(hub, monkeypatch, caplog, cause):
    old = find()
    hub.commit, hub.files["b.safetensors"] = "d" * 40, b"newer"
    if cause == "gpt2":
        hub.files["config.json"] = b'{"model_type": "gpt2"}'
    else:
        hub.outages["GET b.safetensors"] = 1
    assert find() == old
    assert f"cached commit {old.name}" in caplog.text
    assert cause in caplog.text

    def find_offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return find()

    assert find_offline() == old
    hub.commit, hub.files["config.json"] = "e" * 40, NEEDED["config.json"]
    assert (find() / "b.safetensors").read_bytes() == b"newer"
    assert find_offline().name == hub.commit


def test_a_cached_private_model_needs_no_token(hub, caplog):
    folder = find()
    hub.private = True
    assert find() == folder
    assert "HF_TOKEN" in caplog.text


def test_sigterm_in_a_download_leaves_no_partial_file(hub, tmp_path):
    def partial_files():
        return list(tmp_path.rglob("*.incomplete"))

    hub.stalls_at = "GET a.safetensors"
    etag = hashlib.sha256(NEEDED["a.safetensors"]).hexdigest()
    with ServerProcess(MODEL, env=hub.env) as server:
        [partial] = wait_until(lambda: [p for p in partial_files() if p.name.startswith(etag)])
        server.terminate()
        assert server.process.wait(60) == 0
    assert partial_files() == []

    partial.write_bytes(b"as SIGKILL leaves it")
    hub.stalls_at = None
    find()
    assert partial_files() == []


def test_a_warm_start_loads_no_downloader(hub):
    find()
    code = (
        "import sys; from pagewarden_engine.checkpoint.source import open_checkpoint;"
        f"open_checkpoint({MODEL!r}, None, print);"
        "print({'huggingface_hub.hf_api', 'huggingface_hub.file_download'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | hub.env)
    assert output.strip() == b"set()"


@pytest.mark.parametrize("base", [NEEDED, {}], ids=["beside its model", "alone"])
def test_an_adapter_is_refused_by_name(hub, tmp_path, base):
    hub.files = base | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"l"}
    assert_refused("adapter_config.json.*--adapter NAME=")
    assert not any(name.endswith("safetensors") for name in hub.requested)
    assert_refused("adapter_config.json", write(tmp_path, hub.files))


def test_an_unsupported_model_is_refused_before_its_weights(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert_refused("gpt2")
    assert hub.requested == {"config.json", INDEX}


def test_what_the_hub_refuses(hub):
    assert_refused("neither a folder nor a model on the hub", "owner/other")
    assert_refused("no revision 'v2'", MODEL, "v2")
    hub.gated = True
    assert_refused("gated.*HF_TOKEN")


def test_a_token_opens_a_gated_model(hub, monkeypatch):
    hub.gated = True
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    assert (find() / "a.safetensors").exists()


def test_hub_models_that_lack_files(hub):
    del hub.files["b.safetensors"]
    assert_refused('lacks "b.safetensors"')
    hub.files = {"config.json": NEEDED["config.json"], "pytorch_model.bin": b"p"}
    assert_refused("only pickled weights.*pytorch_model.bin")
    hub.files = {"README.md": b"r"}
    assert_refused("has no config.json")


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("in the way")
    assert_refused("cannot be saved.*HF_HOME")


def test_a_folder(tmp_path):
    assert_refused("config.json is missing", tmp_path)
    assert_refused("has neither", write(tmp_path, {"config.json": NEEDED["config.json"]}))
    assert_refused("only pickled weights", write(tmp_path, {"pytorch_model.bin": b"p"}))
    assert find(write(tmp_path, NEEDED)) == tmp_path
    assert_refused("--revision is for hub models", tmp_path, "v1")
    assert_refused("is a file", tmp_path / "config.json")


@pytest.mark.parametrize("model", ["./absent", "/absent/model", "~absent/model", "", "x" * 300])
def test_a_path_that_does_not_exist(model):
    assert_refused("not a folder that exists", model)


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", "a\0", 7, ["a"]])
def test_an_index_may_not_point_outside_its_folder(tmp_path, name):
    write(tmp_path, NEEDED | {INDEX: index_of(name)})
    assert_refused("not a file in its own folder", tmp_path)


GPTQ_FILES = {
    "config.json": NEEDED["config.json"],
    "quantize_config.json": b'{"bits": 4, "group_size": 32}',
    "gptq_model-4bit-32g.safetensors": b"w",
    "tokenizer.json": b"{}",
}


def test_gptq_settings_in_a_file_of_their_own_are_downloaded_and_judged_first(hub):
    hub.files = GPTQ_FILES | {"quantize_config.json": b'{"bits": 7}'}
    assert_refused("quantize_config.json: bits is 7")
    assert hub.requested == {"config.json", "quantize_config.json"}
    hub.commit, hub.files = "d" * 40, GPTQ_FILES
    assert open_checkpoint(MODEL, None, lambda *_: None).quantization.method == "gptq"


@pytest.fixture
def gguf_hub(hub, tiny_model, tmp_path):
    """One type whole, one in parts in a folder, and others that are not to be touched."""
    folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    model = convert(tiny_model)
    model.write(folder / "tiny.F16.gguf")
    model.write(folder / "Q8_0" / "tiny-Q8_0.gguf", split_max_tensors=12)
    hub.files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.gguf")}
    others = ("tiny-BF16", "mmproj-tiny-F16", "tiny-Q4_K_M", "tiny-UD-Q4_K_M")
    hub.files |= {f"{name}.gguf": b"other" for name in others}
    return hub


def find_gguf(kind):
    return open_checkpoint(f"{MODEL}:{kind}", None, lambda *_: None).path


def test_a_type_names_the_gguf_files_to_download(gguf_hub, monkeypatch):
    whole = find_gguf("f16")
    assert gguf_hub.requested == {whole.name} == {"tiny.F16.gguf"}
    with ServerProcess(f"{MODEL}:Q8_0", env=gguf_hub.env) as server:
        assert server.ready().client.model_info().model == f"{MODEL}:Q8_0"
    parts = {f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)}
    assert gguf_hub.requested == {whole.name, *parts}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_gguf("F16") == whole
    first = find_gguf("Q8_0")
    first.with_name("tiny-Q8_0-00002-of-00002.gguf").unlink()
    assert_refused("HF_HUB_OFFLINE", f"{MODEL}:Q8_0")


def test_a_type_that_is_absent_or_ambiguous_gets_the_choices(gguf_hub):
    assert_refused(f"Give --model {MODEL}:TYPE, .*: BF16, F16, Q4_K_M, Q8_0.$")
    assert_refused("no GGUF file of type Q5_K_M.*BF16, F16", f"{MODEL}:Q5_K_M")
    assert_refused("several .*: tiny-Q4_K_M, tiny-UD-Q4_K_M", f"{MODEL}:Q4_K_M")
    del gguf_hub.files["Q8_0/tiny-Q8_0-00002-of-00002.gguf"]
    assert_refused("lacks .*00002-of-00002", f"{MODEL}:Q8_0")
    assert_refused("nor a hub name", f"{MODEL}:")
    assert not gguf_hub.requested
    assert_refused("tiny-Q4_K_M.gguf is not a GGUF file", f"{MODEL}:tiny-Q4_K_M")


@pytest.mark.parametrize("config", [b'{"model_type": "mistral"}', NEEDED["config.json"]])
def test_a_config_beside_gguf_files_does_not_hide_them(hub, tmp_path, config):
    hub.files = {"config.json": config, "tiny.Q4_0.gguf": b"g"}
    assert_refused(f"Give --model {MODEL}:TYPE, .*: Q4_0.$")
    assert_refused("folder of GGUF files.*tiny.Q4_0.gguf", write(tmp_path, hub.files))
    hub.files |= NEEDED
    assert (find() / "a.safetensors").exists()
    assert find(write(tmp_path, NEEDED)) == tmp_path


def test_a_damaged_gguf_update_leaves_the_cached_file(gguf_hub, caplog):
    old = find_gguf("F16")
    gguf_hub.commit = "d" * 40
    gguf_hub.files[old.name] = gguf_hub.files[old.name][:-100]
    assert find_gguf("F16") == old
    assert "cut short" in caplog.text


def test_fetching_one_type_leaves_another_its_offline_start(gguf_hub, monkeypatch):
    old = find_gguf("F16")
    gguf_hub.commit = "d" * 40
    new = find_gguf("Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (find_gguf("f16"), find_gguf("Q8_0")) == (old, new)
