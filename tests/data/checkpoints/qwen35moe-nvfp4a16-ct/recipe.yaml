default_stage:
  default_modifiers:
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*visual.*', 're:.*mlp.gate$', 're:.*shared_expert_gate$', 're:.*in_proj_[ab]$']
      scheme: NVFP4A16
      bypass_divisibility_checks: false
      requires_calibration_data: false
