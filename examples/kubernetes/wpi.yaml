# A RayJob that syncs its weights through the WPI driver of each node; see docs/wpi.md. It has not run on Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: wpi-job}
spec:
  entrypoint: >-
    verl-compat run -m verl.experimental.fully_async_policy.fully_async_main
    actor_rollout_ref.rollout.checkpoint_engine.backend=wpi
    trainer.nnodes=1 trainer.n_gpus_per_node=8 rollout.nnodes=1 rollout.n_gpus_per_node=8 YOUR_OVERRIDES
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60 # time to unstage before the pods go
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers: [{name: ray, image: YOUR_IMAGE}]
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: YOUR_IMAGE
                env:
                  - name: WPI_NODE_IP
                    valueFrom: {fieldRef: {fieldPath: status.hostIP}}
                resources:
                  limits: {nvidia.com/gpu: "8"}
                volumeMounts: [{name: wpi, mountPath: /run/wpi/sockets}]
            volumes:
              - name: wpi
                hostPath: {path: /run/wpi/sockets}
