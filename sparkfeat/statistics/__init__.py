"""What a fit measures. Every statistic merges exactly, so no result depends on partitioning or row order."""
