//! Grouping waiting prompts, and choosing a merged or a padded layout for each group.
