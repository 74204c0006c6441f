"""Runs a TensorFlow worker or parameter server, for a script that is only their coordinator."""

if __name__ == "__main__":
    tf = __import__("tensorflow")
    task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(task.cluster_spec(), task.task_type, task.task_id, "grpc").join()
