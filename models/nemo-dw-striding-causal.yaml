format: 1
description: NeMo's causal depthwise subsampling by 8
extends: nemo-dw-striding
# NeMo pads the frequency axis causally too.
params: {padding: [[2, 1], [2, 1]], normalize: false}
