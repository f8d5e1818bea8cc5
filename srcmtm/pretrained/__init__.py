"""Translation models from other toolkits."""
