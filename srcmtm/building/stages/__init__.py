"""One file per stage. Each `run_stage` skips the outputs that exist, so that a build resumes."""
