# As mistral.rs documents it.
0-1:
  isq: Q4_0
/mlp\.down_proj/:
  isq: Q5_1
  device: cpu
