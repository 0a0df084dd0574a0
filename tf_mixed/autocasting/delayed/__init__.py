"""Delayed scaling: `fit` narrows each operand at a scale from its history, and judges afterwards.

That spares the pass that measures an operand. `api.py` calls `retaking.attach`, and nothing else
imports this folder. Without that call, every operand is measured. The optimizer saves the history.

    retaking         runs the attempts at a step, as `fit.runner.Attempts`
    scale_history    holds the scales, and refuses an unsound step, as `optimizers.step.Judge`
    tracking         runs and observes the products, as `products.delayed_scales.DelayedScales`
    records          turns what it has recorded into an observation
    operand_scales   is the rule
    norms, results   get its observations from the float16 copies and the gradients, by `packing`
    reuse            has other parts of the backward pass read those copies
"""
