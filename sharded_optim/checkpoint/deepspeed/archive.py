"""Opens a file of `torch.save`, and leaves its tensors on disk."""

from __future__ import annotations

import io
import os
import pickle
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

from sharded_optim.checkpoint.deepspeed.unpickling import Unpickler

# What a file that is cut short, or is of another kind, makes the parsers raise.
MALFORMED = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, EOFError),
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError),
)
_BUFFER_BYTES = 1 << 20


class _Record(NamedTuple):
    position: int
    nbytes: int
    crc32: int  # It is 0 if torch was told to compute none.


class Archive:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ValueError(f"{path} is missing from the checkpoint")
        self.path, self.nbytes = path, path.stat().st_size
        self.records: dict[str, _Record] = {}
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            try:
                self.content = self._read_zip(file) if is_zip else self._read_sequence(file)
            except MALFORMED as error:
                raise ValueError(
                    f"{path} is damaged, or is no file of torch.save: {error}"
                ) from error

    @property
    def has_checksums(self) -> bool:
        return any(record.crc32 for record in self.records.values())

    def verify(self) -> None:
        with self.path.open("rb") as file:
            for position, nbytes, expected in self.records.values():
                if not expected:
                    continue
                file.seek(position)
                checksum = 0
                for done in range(0, nbytes, _BUFFER_BYTES):
                    checksum = zlib.crc32(file.read(min(_BUFFER_BYTES, nbytes - done)), checksum)
                if checksum != expected:
                    raise ValueError(f"{self.path} was altered: its checksum does not match")

    def _read_zip(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if info.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it is compressed")
                record = _Record(seek_data(info, file), info.file_size, info.CRC)
                self.records[info.filename.split("/", 1)[1]] = record

        def read(name: str) -> bytes:
            file.seek(self.records[name].position)
            return file.read(self.records[name].nbytes)

        if "byteorder" in self.records and read("byteorder") != b"little":
            raise ValueError("it is big-endian")
        unpickler = Unpickler(io.BytesIO(read("data.pkl")), self.path)
        content = unpickler.load()
        for key, storage in unpickler.storages.items():
            storage.position, nbytes, _ = self.records[f"data/{key}"]
            if nbytes != storage.nbytes:
                raise ValueError("a storage has the wrong size")
        return content

    def _read_sequence(self, file: IO[bytes]) -> Any:
        """torch's older format: five pickles, and then each storage after its length."""
        unpicklers = [Unpickler(file, self.path) for _ in range(5)]
        _, _, system, content, keys = (unpickler.load() for unpickler in unpicklers)
        if not system["little_endian"]:
            raise ValueError("it is big-endian")
        end = file.tell()
        for storage in map(unpicklers[3].storages.__getitem__, keys):
            storage.position, end = end + 8, end + 8 + storage.nbytes
        if end != self.nbytes or len(keys) != len(unpicklers[3].storages):
            raise ValueError(f"it has {self.nbytes:,} bytes, where {end:,} are needed")
        return content


def seek_data(info: zipfile.ZipInfo, file: IO[bytes]) -> int:
    """Goes to the data of this member of a zip file, and returns that position."""
    file.seek(info.header_offset + 26)  # The lengths of the name and of the padding.
    return file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
