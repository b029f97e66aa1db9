"""Each preset gets each job right with its default settings, and on other sizes, seeds and scales."""

from tests import jobs

# The largest error that is right.
LIMITS = {
    jobs.freeze_behind: 0.04,
    jobs.schedule_behind: 0.005,
    jobs.clamp_behind: 0.03,
    jobs.entries_frozen_behind: 0.01,
    jobs.frozen_mid_run: 0.001,
    jobs.thawed_mid_run: 2,
    jobs.more_features_than_rows: 1.1,
    jobs.collinear_columns: 2,
    jobs.bias_before_batch_norm: 1,
    jobs.relapse_after_fit: 0.01,
    jobs.separable_rows: 0.01,
    jobs.undefined_region: 0.01,
    jobs.bad_batches: 0.005,
    jobs.variational_on_raw_features: {"auto": 140, "kt_adam": 170},
    jobs.gaussian_process_in_100_steps: 0.01,
    jobs.bfloat16_long_run: 0.02,
    jobs.leaves_of_unlike_scale: 0.03,
    jobs.wandering_target: 1.5,
}
