"""The code that our results were compared with. `python -m tests.detr.record` prints a repository's digests."""

from .._adapters.scanner import Library

# Each function of a criterion and its matcher, and each that they call. One that repositories share is listed once.
_DIGESTS = """
# Peterande/D-FINE at 4a1f73a
Q5PhA56zHcZGwoxI du0mhF6mbBaPV5z9 DjuLnPUjT2l0yHpx 0Ie0iVeZIp5lWp94 2zrZsYW_fjVMp1oz ADop8DQCirD700oo ahvQOybLqxq42F2F
l4CWDnWZ_wHFPVkL 8n1xPBiORPcFv5iw 5Lqe9NcHUZegzykJ G2RpW65H4udvCeXW iYlkQc_ZFq5fmVl9 2eWoQcyqIWPDHLUQ Q739-auqsY9HEg4J
Q-YMmnoU5_7YG1Am opTklbn3iSGFPJzq cU__bmiWO5VPKgVP Th0_573C2rJqkAG4 5w_4sgoOb7Jy3P-G mzKeOPsSKHPFMBz4 zslgRhckckqTekKE
zczbt82jVtq9t23- HrKYI66zHbIHQ766 x3sCTlK9r6j1NVjn TppP4UWfqgLggOnF
# Intellindust-AI-Lab/DEIM at 09d35d5
PvQBvIUs3h7JXRJ8 5sfebegS9zTXoDHk 88SOlAKlBiekKFrX YNQc9FePZf8H2Cl- hXtvWeJ6fzplmluR
# lyuwenyu/RT-DETR at 068dfde
jX33hEOP16_bywIV TlR8GDthBgcOzdJk GLQCNqAGlxhC5X06 Ft5BpPn__YM9UlI_ kHkpOpA1MdIkUSwJ ZZJERj_QQ_1Fh9pt gfYUjZtcY2M5VMqp
Ho6kmvPYuAP1Kspu GfznlcKiyeB3CITl AiNvTuK2ukm58rTH MoV1Pd96dH8LSfeI vyAy4v9Q9P80a6F0 BhRM4JCCBcAnu3zO ymSuBHiOfxSRxchm
DBMWaj0wjp0YtsS_ MvK-BmQ1LOibgKUn 4fnZUtxrpX6iSqi8 Mb0qOzOgw58pvDxg NO57r2OtTGsDQF3w
"""
REPOSITORIES = Library(None, {word for line in _DIGESTS.splitlines() if line[:1] != "#" for word in line.split()})
