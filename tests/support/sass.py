"""Counts the instructions in a kernel compiled for an NVIDIA GPU. It needs only the cuobjdump that Triton ships."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import triton

KINDS = {
    "float": "FFMA FADD FMUL HFMA2 HADD2 HMUL2 DFMA DADD DMUL",
    "integer": "IADD3 IADD VIADD IMAD LEA ISETP LOP3 SHF SEL PRMT MOV IMNMX VIMNMX VIADDMNMX IABS PLOP3 P2R R2P SGXT "
    "BMSK POPC FLO CS2R S2R S2UR R2UR LDC",
    "wgmma": "HGMMA",
    "load": "LDG LD",
    "async_load": "LDGSTS",
    "store": "STG ST",
    "spill": "LDL STL",
    "shuffle": "SHFL REDUX",
    "barrier": "BAR",
}
KIND_OF = {name: kind for kind, names in KINDS.items() for name in names.split()}
KIND_OF |= {f"U{name}": "integer" for name in KINDS["integer"].split()}  # the same, once for a whole warp
LINE = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str

    @property
    def kind(self):
        if self.opcode.startswith("HFMA2.MMA"):  # the assembler's way to load a constant
            return "integer"
        return KIND_OF.get(self.opcode.split(".")[0], "other")

    @property
    def bits(self):
        """Of a load or a store."""
        width = re.search(r"\.[US]?(8|16|64|128)(\.|$)", self.opcode)
        return int(width[1]) if width else 32

    @property
    def multiply_adds(self):
        """One warp's share of a wgmma, which four warps run together."""
        shape = re.search(r"GMMA\.(\d+)x(\d+)x(\d+)", self.opcode)
        return int(shape[1]) * int(shape[2]) * int(shape[3]) // 4 if shape else 0


def dump(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def instructions(cubin):
    found = LINE.findall(dump(cubin, "-sass"))
    return [Instruction(int(address, 16), opcode, operands) for address, opcode, operands in found if opcode != "NOP"]


def innermost_loops(code):
    """A loop ends in a backward branch. Past the last EXIT lie subroutines and side paths, which also branch back."""
    end = max(x.address for x in code if x.opcode == "EXIT")
    spans = {}
    for x in code:
        target = re.search(r"0x[0-9a-f]+$", x.operands.strip()) if x.opcode.startswith("BRA") else None
        if target and int(target[0], 16) < x.address <= end:
            spans[int(target[0], 16)] = x.address
    return [
        [x for x in code if first <= x.address <= last]
        for first, last in spans.items()
        if not any(first < other and spans[other] <= last for other in spans)
    ]


def count(code):
    """Both sides of a branch are counted."""
    kinds = Counter(x.kind for x in code)
    accesses = [x for x in code if x.kind in ("load", "async_load", "store")]
    return {
        **{kind: kinds[kind] for kind in KINDS},
        "instructions": len(code),
        "multiply_adds": sum(x.multiply_adds for x in code),
        "bytes": sum(x.bits // 8 for x in accesses),
        "widest": max((x.bits for x in accesses), default=0),
    }


def resident_warps(registers, warps, shared):
    """On sm_90: four files of 16,384 registers, given out 256 at a time, and 228 KB, of which a block takes 1 more."""
    registers_a_warp = -(-registers // 8) * 256
    by_registers = 4 * (16384 // registers_a_warp) // warps
    by_shared_memory = 228 * 1024 // (shared + 1024)
    return warps * min(32, 64 // warps, by_registers, by_shared_memory)
