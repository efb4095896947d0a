"""Reads what decides a kernel's time out of its machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import triton

_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: list[tuple[int, str]]  # address and text

    def loop(self) -> list[str]:
        """The instructions of the longest loop."""
        jumps = [
            (int(jump[1], 16), at) for at, text in self.instructions if (jump := re.search(r"BRA.* 0x(\w+)", text))
        ]
        start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
        return [text for at, text in self.instructions if start <= at <= end]

    def access_bits(self, opcode: str) -> Counter[int]:
        """How many LDG or STG instructions of each width the loop has."""
        found = (
            re.search(rf"\b{opcode}\.E\S*?(?:\.[US]?(8|16|64|128))?(?:\.CONSTANT)? ", text) for text in self.loop()
        )
        return Counter(int(access[1] or 32) for access in found if access)


def _cuobjdump(*arguments: str | Path) -> str:
    environment = {"PATH": str(_TOOLS)}  # it runs nvdisasm, which lies beside it
    command = [_TOOLS / "cuobjdump", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=True).stdout


def spilled_bytes(kernel: Any) -> int:
    if "amdgcn" in kernel.asm:
        return sum(
            map(int, re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", kernel.asm["amdgcn"]))
        )
    return of_triton(kernel, disassemble=False).spilled_bytes


def extension_stack_bytes(file: str, target: str) -> dict[str, int]:
    """Of each of the CUDA extension's kernels, by mangled name, for a target such as "sm_90". Spills go there."""
    found = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", _cuobjdump("-res-usage", "-arch", target, file))
    return {name: int(size) for name, size in found}


def of_triton(kernel: Any, disassemble: bool = True) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", _cuobjdump("-res-usage", file.name)))
        listing = _cuobjdump("-sass", file.name) if disassemble else ""
    instructions = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    return MachineCode(
        int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"]), kernel.metadata.shared, instructions
    )
