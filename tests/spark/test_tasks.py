import pytest

from sparkfeat.spark.tasks import fewer_tasks


@pytest.mark.parametrize(("mib_for_each_core", "tasks_for_each_core"), [(200, 1), (300, 2), (1000, 4)])
def test_each_core_gets_a_few_large_tasks(spark, mib_for_each_core, tasks_for_each_core):
    cores = spark.sparkContext.defaultParallelism
    tasks = fewer_tasks(spark, 100, cores * mib_for_each_core << 20)
    assert tasks.rdd.getNumPartitions() == cores * tasks_for_each_core
    assert [row.id for row in tasks.collect()] == list(range(100))
