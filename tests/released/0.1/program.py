"""A caller of release 0.1, which uses each public name and each option. It must never need an edit."""

# ruff: noqa: C408

import sys

from act_rewrite import (
    ActRewriteError,
    CompareOptions,
    FileError,
    Options,
    Result,
    UsageError,
    compare,
    inspect,
    rewrite,
)

model = sys.argv[1]
inputs = dict(inputs=None, dims={}, shapes={}, ranges={}, samples=2, seed=1, save_inputs=None)
running = dict(device="cpu", provider=None, provider_options={}, threads=1, opt_level="all", latency=False)
limits = dict(
    max_abs={"logits": 0.01, None: 0.1}, max_rel_l2=2e-3, min_cosine=0.99, min_top1=0.5, max_slowdown=None
)
choice = dict(gelu="tanh", forms={}, site_forms={"layer.0/gelu": "erf"}, portable=True, avoid=["Gelu"])
filters = dict(fuse=False, fold_scales=False, only=["*"], skip=[], allow_missing=False)
saving = dict(output="out.onnx", keep_failed=False, dry_run=False, verify=True, trace=False)

options = Options(**inputs, **running, **limits, **choice, **filters, **saving, auto=False, time_budget=5)
result = rewrite(model, options, progress=lambda task, done=0, total=None: None)
assert isinstance(result, Result)
print(result.verdict, result.exit_code, result.to_dict()["schema"], *(each.form for each in result.sites))
print(compare(model, result.output, CompareOptions(**inputs, **running, **limits)).drift.outputs[0].name)
print(inspect(model).remaining)
for call, kind in ((lambda: inspect("missing.onnx"), FileError), (lambda: Options(samples=0), UsageError)):
    try:
        call()
    except ActRewriteError as error:
        print(isinstance(error, kind), error.exit_code)
