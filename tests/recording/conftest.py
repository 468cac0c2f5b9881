import pytest

from shmvec.recording import writer


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "_CHUNK_ROWS", 21)
