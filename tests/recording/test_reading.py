"""Stored files, damage, gaps and paths."""

import json
import os
import pickle
import re
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from diaries import NESTED, Diarist, layouts, record
from envs import Counter
from gymnasium.vector import SyncVectorEnv
from support import run_script

import shmvec
from shmvec.cli import main
from shmvec.recording import (
    Dataset,
    Recorder,
    RecordingError,
    episodes_layout,
    read_episodes,
    reader,
)

FIXTURE = Path(__file__).parent / "format-1"


@layouts
def test_format_1_still_opens(layout):
    episodes = list(read_episodes(FIXTURE / layout))
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert [summary(episode) for episode in episodes] == expected
    assert not any(episode.infos or episode.extras for episode in episodes)
    dataset = Dataset(FIXTURE / layout)
    assert [summary(dataset[i]) for i in range(len(dataset))] == expected
    assert dataset.metadata == {} and dataset.runs[0]["spec"] is None
    assert main(["inspect", str(FIXTURE / layout), "--verify"]) == 0


@layouts
@pytest.mark.parametrize("version", [2, 3])
def test_later_formats_still_open(version, layout):
    folder = FIXTURE.with_name(f"format-{version}")
    dataset, expected = Dataset(folder / layout), json.loads((folder / "expected.json").read_text())
    found = {e.id.partition("-")[2]: summary(e, leave_out=["id"]) for e in dataset}
    assert found == expected and dataset.metadata == {"note": "é"} and dataset.runs[0]["seed"] == 0
    assert dataset.runs[0]["closed"] == (None if version == 2 else True)


def summary(episode, leave_out=("id", "infos", "extras")):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(part) for key, part in value.items()}
        return (
            value.tolist()
            if isinstance(value, np.ndarray)
            else [*map(plain, value)]
            if isinstance(value, tuple)
            else value
        )

    return plain({key: value for key, value in vars(episode).items() if key not in leave_out})


def newer(file):
    table = pq.read_table(file)
    header = json.loads(table.schema.metadata[b"shmvec"]) | {"format": 4}
    pq.write_table(table.replace_schema_metadata({"shmvec": json.dumps(header)}), file)


def flip_a_bit(file):
    column = pq.read_metadata(file).row_group(0).column(0)
    data = bytearray(file.read_bytes())
    data[
        (column.dictionary_page_offset or column.data_page_offset)
        + column.total_compressed_size
        - 3
    ] ^= 1
    file.write_bytes(data)


@layouts
@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-20]), ""),
        (
            lambda file: pq.write_table(pa.table({"item": [pickle.dumps(1)]}), file),
            "not written by shmvec",
        ),
        (newer, "format is 4"),
        (flip_a_bit, "checksum"),
    ],
)
def test_bad_files_are_named(harm, reason, layout, tmp_path):
    file = Path(shutil.copy(min((FIXTURE / layout).rglob("*.parquet")), tmp_path))
    harm(file)
    with pytest.raises(RecordingError, match=f"{re.escape(str(file))}.*{reason}"):
        list(read_episodes(tmp_path))


def parts(path):
    return sorted(path.rglob("*.parquet"))


def by_id(episodes):
    return {episode.id: summary(episode) for episode in episodes}


def ids_in(file):
    with file.open("rb") as handle:  # pyarrow closes a path late, and Windows cannot delete it
        return set(pq.read_table(handle, columns=["eps_id"])["eps_id"].to_pylist())


@pytest.fixture
def run(layout, tmp_path, small_chunks, monkeypatch):
    """Many files, with episodes that span them in either layout."""
    monkeypatch.setattr(episodes_layout, "_ROW_BYTES", 3000)
    envs = SyncVectorEnv([partial(Diarist, NESTED)] * 3)
    record(envs, tmp_path / "data", 90, layout=layout, rows_per_file=20 if layout == "steps" else 5)
    return tmp_path / "data"


@layouts
@pytest.mark.parametrize("lost", [[0], [2], [2, 3], [-1], [-3, -2, -1]], ids=str)
def test_a_missing_part_is_named_and_the_rest_can_be_read(run, lost, capsys):
    whole, files = by_id(read_episodes(run)), parts(run)
    touched = set().union(*(ids_in(files[part]) for part in lost))
    for part in lost:
        files[part].unlink()
    for read in (read_episodes, Dataset):
        with pytest.raises(RecordingError, match=f"lacks {files[lost[0]].name}"):
            list(read(run))
        with pytest.warns(UserWarning, match=files[lost[-1]].name):
            rest = by_id(read(run, skip_damaged=True))
        assert rest and rest == {name: whole[name] for name in whole.keys() - touched}
    assert main(["inspect", str(run), "--verify"]) == 1
    assert re.search(f"FAULT: .*{files[lost[0]].name}", capsys.readouterr().out)


@layouts
def test_a_copy_says_whether_it_is_complete(run, capsys):
    files, whole = parts(run), by_id(read_episodes(run))
    assert (Dataset(run).runs[0]["closed"], Dataset(run).runs[0]["parts"]) == (True, len(files))
    status = (file := files[0].with_name("_run.json")).read_text()
    for text, fault in [
        ("[]", "cannot read"),
        (None, None),
        (None, "lacks _run.json"),
        (status, "lacks part-000000.parquet to"),
    ]:
        file.unlink(missing_ok=True) if text is None else file.write_text(text)
        for part in files[-1:] if fault == "lacks _run.json" else files[:-1] * (text == status):
            part.unlink()
        assert main(["inspect", str(run), "--verify"]) == bool(fault)
        if fault:
            assert fault in capsys.readouterr().out
            with pytest.raises(RecordingError, match=fault):
                list(read_episodes(run))
        else:  # the last part says that it is the last
            assert by_id(read_episodes(run)) == whole


@pytest.mark.parametrize("flushed", [False, True])
def test_a_run_that_is_not_closed_says_so(flushed, tmp_path, capsys):
    with Recorder(SyncVectorEnv([Counter]), tmp_path, "steps" if flushed else "episodes") as envs:
        envs.reset(), envs.step([0]), envs.flush()
        assert main(["inspect", str(tmp_path), "--verify"]) == 0
        assert "was killed, or goes on" in capsys.readouterr().out
    assert main(["inspect", str(tmp_path)]) == 0 and "killed" not in capsys.readouterr().out


def test_after_a_gap_in_format_1_each_envs_first_episode_is_in_doubt(tmp_path):
    shutil.copy(parts(FIXTURE / "steps")[1], tmp_path)
    whole = by_id(read_episodes(FIXTURE / "steps"))
    with pytest.warns(UserWarning, match="part-000000"):
        rest = by_id(read_episodes(tmp_path, skip_damaged=True))
    assert rest.items() <= whole.items() and not rest.keys() & ids_in(parts(FIXTURE / "steps")[0])


@layouts
@pytest.mark.parametrize("harm", [flip_a_bit, lambda file: file.write_bytes(b"")])
def test_a_damaged_part_can_be_skipped(run, harm, capsys):
    whole, file = by_id(read_episodes(run)), parts(run)[2]
    untouched = whole.keys() - ids_in(file)
    harm(file)
    with pytest.warns(UserWarning, match=file.name):
        rest = by_id(read_episodes(run, skip_damaged=True))
    assert untouched <= rest.keys() < whole.keys() and rest.items() <= whole.items()
    with pytest.warns(UserWarning, match=file.name):
        count = len(dataset := Dataset(run, skip_damaged=True))
    assert by_id(dataset[i] for i in range(count)) == by_id(dataset) == rest
    np.testing.assert_allclose(dataset.returns, [episode.rewards.sum() for episode in dataset])
    assert main(["inspect", str(run), "--verify"]) == 1
    assert capsys.readouterr().out.count("FAULT") == 1


@layouts
def test_one_file_is_read_if_its_episodes_begin_in_it(run):
    seen, outcomes = set(), set()
    for file in parts(run):
        outcomes.add(continues := bool(ids_in(file) & seen))
        if continues:
            with pytest.raises(RecordingError, match=re.escape(f"may begin before {file}")):
                list(read_episodes(file))
        else:
            assert by_id(read_episodes(file)).keys() == ids_in(file)
        seen |= ids_in(file)
    assert outcomes == {False, True}


@layouts
@pytest.mark.posix("symbolic links for every user")
def test_links_and_copies_are_read_once(run, tmp_path):
    (folder := tmp_path / "gathered").mkdir()
    (folder / "link").symlink_to(run)
    whole = [episode.id for episode in read_episodes(run)]
    assert [episode.id for episode in read_episodes(folder)] == whole
    (folder / "again").symlink_to(parts(run)[0].parent)
    (folder / "loop").symlink_to(folder)
    shutil.copytree(run, folder / "copy")
    assert [episode.id for episode in read_episodes(folder)] == whole
    (folder / "latest").symlink_to("nowhere")
    with pytest.warns(UserWarning, match="latest leads nowhere"):
        assert len(Dataset(folder)) == len(whole)
    (folder / "latest").rename(folder / "run-000001-00009")
    with pytest.raises(RecordingError, match="00009 leads nowhere"):
        Dataset(folder)


@pytest.mark.parametrize("spell", [Path.as_uri, lambda path: Path(path.as_uri()), os.path.relpath])
def test_spellings_of_a_path(spell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "a b"
    assert main(["record", "CartPole-v1", str(spell(folder)), "--steps", "9"]) == 0
    assert sum(map(len, read_episodes(spell(folder)))) == 9 and os.listdir() == ["a b"]


@pytest.mark.parametrize("path", ["s3://bucket/x", Path("gs://bucket"), "file://host/data"])
def test_other_urls_are_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (partial(Recorder, SyncVectorEnv([Counter])), read_episodes, Dataset):
        with pytest.raises(ValueError, match="not a local path"):
            use(path)
    assert main(["inspect", str(path)]) == 2 and not os.listdir()


@layouts
def test_rewritten_files_are_read_or_say_what_they_lack(run, layout):
    whole, file = by_id(read_episodes(run)), parts(run)[1]
    table, footer = pq.read_table(file), pq.read_metadata(file).metadata
    pq.write_table(table, file, row_group_size=2)
    if layout == "steps":
        with pytest.raises(RecordingError, match=r"lacks the metadata key shmvec\.unfinished"):
            list(read_episodes(run))
        pq.write_table(table.replace_schema_metadata(footer), file, row_group_size=2)
    assert by_id(read_episodes(run)) == whole
    table.to_pandas().to_parquet(file)
    with pytest.raises(RecordingError, match=r"lacks the metadata key shmvec,.*pandas"):
        list(read_episodes(run))


@layouts
@pytest.mark.parametrize("batch", [1, 1 << 20])
def test_a_dataset_picks_what_iteration_gives(run, batch, monkeypatch):
    monkeypatch.setattr(reader, "_BATCH_BYTES", batch)
    episodes, dataset = list(read_episodes(run)), Dataset(run)
    expected = [summary(episode) for episode in episodes]
    assert [summary(episode) for episode in dataset] == expected
    dataset = pickle.loads(pickle.dumps(dataset))
    assert [summary(dataset[i]) for i in np.arange(-len(dataset), 0)] == expected
    assert [summary(episode) for episode in dataset[::-3]] == expected[::-3]
    for index in ([5, -1, 5, 0], dataset.lengths > 3, np.argsort(dataset.returns)[-3:], []):
        picked = [expected[i] for i in np.arange(len(expected))[index]]
        assert [summary(episode) for episode in dataset[index]] == picked
    assert dataset.lengths.tolist() == [len(episode) for episode in episodes]
    np.testing.assert_allclose(dataset.returns, [episode.rewards.sum() for episode in episodes])
    assert dataset.observation_space == dataset.action_space == NESTED
    for index in (len(dataset), [len(dataset)], [True], [0.5], [[0]], (0,)):
        with pytest.raises(IndexError):
            dataset[index]


@layouts
def test_a_dataset_reads_only_what_it_is_asked_for(run, capsys):
    flip_a_bit(parts(run)[-1])
    dataset = Dataset(run)
    assert len(dataset) > 20 and len(dataset[0]) and main(["inspect", str(run)]) == 0
    with pytest.raises(RecordingError, match="checksum"):
        list(dataset)


def test_runs_say_where_they_came_from(tmp_path):
    made = (
        shmvec.make_vec,
        gymnasium.make_vec,
        partial(gymnasium.make_vec, vectorization_mode="async"),
    )
    for seed, make in enumerate(made):
        metadata = {"team": Path("a"), "rates": np.ones(2), "trial": np.int64(seed)}
        with Recorder(make("Pendulum-v1", 2, g=3.0), tmp_path, metadata=metadata) as recorder:
            recorder.reset(seed=seed)
            recorder.step(recorder.action_space.sample())
    dataset = Dataset(tmp_path)
    assert dataset.metadata == {"team": "a", "rates": [1, 1]} and dataset.env_id == "Pendulum-v1"
    for seed, run in enumerate(dataset.runs):
        assert run["seed"] == run["metadata"]["trial"] == seed
        assert run["spec"]["kwargs"] == {"g": 3.0} and run["versions"]["numpy"] == np.__version__
    with pytest.raises(TypeError, match=r"metadata\['tags'\] .*holds a set"):
        Recorder(SyncVectorEnv([Counter]), tmp_path, metadata={"tags": {1}})
    with pytest.raises(ValueError, match="both '1'"):
        Recorder(SyncVectorEnv([Counter]), tmp_path, metadata={"by seed": {1: 2, "1": 3}})
    record(SyncVectorEnv([partial(Diarist, NESTED)]), tmp_path)
    with pytest.raises(RecordingError, match="spaces differ"):
        Dataset(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0


def test_inspect_counts_and_prints_text_as_text(tmp_path, capsys):
    envs = gymnasium.make_vec("CartPole-v1", 4, "sync")
    envs.spec = type("Spec", (), {"id": "[red]\x1b[2J\nFAULT"})
    with Recorder(envs, tmp_path, metadata={"[b]\x9b": ":smile:"}) as recorder:
        recorder.reset(seed=0)
        for _ in range(99):
            recorder.step(recorder.action_space.sample())
    assert main(["inspect", str(tmp_path), "--verify"]) == 0
    out, episodes = capsys.readouterr().out, list(read_episodes(tmp_path))
    assert r"[red]\x1b[2J\nFAULT" in out and r'{"[b]\x9b": ":smile:"}' in out
    assert all(line.isprintable() for line in out.split("\n"))
    assert re.search(rf"episodes +{len(episodes)},.*\nsteps +{sum(map(len, episodes))}\n", out)
    counts = re.findall(r"^ +[\d.]+ +[\d.]+ +(\d+) ", out, re.M)
    assert sum(map(int, counts)) == sum(not episode.unfinished for episode in episodes)


def test_inspect_tells_of_an_unfinished_file(tmp_path, capsys):
    source = """
        import os, pathlib, shmvec
        from shmvec.recording import Recorder, files, writer
        files._SMALL_FILE_BYTES, writer.SAVE_SECONDS = 0, 99
        envs = Recorder(shmvec.make_vec("CartPole-v1", 8, vector_kwargs={"num_workers": 0}), "data")
        envs.reset()
        while not any(envs.run_path.glob(files.DRAFTS)):
            envs.step([0] * 8)
        os._exit(0)
    """
    run_script(tmp_path, source, cwd=tmp_path)
    (draft,) = tmp_path.glob("data/*/*/.*")
    assert main(["inspect", str(tmp_path / "data"), "--verify"]) == 0
    assert f"{draft} is unfinished" in capsys.readouterr().out
