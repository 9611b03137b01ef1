"""The part `rank`: one of 8 ranks of GLM-5.2, with rank 64 on every expert and no communication."""

import os
from pathlib import Path

from table import Report, milliseconds
from workloads import rehearse, report_timing

SHAPES = "train=1x8192,1x32768", "groups=1x16x512x1536", "decode=1x1x512,1x16x512,128x1x16000,8x16x512"


def run(report: Report, build: Path) -> None:
    model = os.environ.get("GLM_CONFIG", "nvidia/GLM-5.2-NVFP4")
    rehearsal = rehearse(build, model, "--ranks", "8", "quantize=nvfp4", *SHAPES)["rehearsal"]
    for timing in rehearsal["timings"]:
        waiting, sending = (
            milliseconds(timing["waiting_seconds"]),
            milliseconds(timing["communication_seconds"]),
        )
        report_timing(report, timing, f"computed: busiest rank +{waiting}, links +{sending}")
    step = rehearsal["grpo_step"]
    report.note(
        f"A GRPO step of {step['shape']} on the node comes to {step['seconds']:.0f} s: {step['sampling_seconds']:.0f} s "
        f"of sampling, {step['training_seconds']:.0f} s of training and, computed, {step['waiting_seconds']:.0f} s for "
        f"the busiest rank and {step['communication_seconds']:.0f} s of communication."
    )
