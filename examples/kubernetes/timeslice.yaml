# A RayJob that takes turns on its trainer's GPUs; see docs/timeslice.md. It has not run on Kubernetes.
# For the next job, replace job-a everywhere and keep the one ResourceClaim.
# However the job ends, KubeRay deletes its pods, and the head's preStop hook frees its lock.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: trainer-gpus}
spec:
  devices:
    requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com, allocationMode: ExactCount, count: 1}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: job-a}
spec:
  entrypoint: bash /workspace/train.sh # the launch line of docs/timeslice.md
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 1800 # long enough for the turns that may be ahead in the queue
          containers:
            - name: ray
              image: YOUR_IMAGE
              env: &env
                - {name: TIMESLICE_ORCH_ADDR, value: "timeslice-timesliceorchestrator.timeslice-system.svc:50051"}
                - {name: TIMESLICE_JOB_ID, value: job-a}
                - {name: TIMESLICE_GROUP, value: trainers}
                - {name: TIMESLICE_REQUIRE_PG_PINNING, value: "1"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
                - {name: NCCL_CUMEM_ENABLE, value: "0"} # the GPU snapshots need both of these
                - {name: NCCL_NVLS_ENABLE, value: "0"}
              lifecycle:
                preStop:
                  exec: {command: [python, -m, verl_compat_adapters.timeslice, --wait]}
    workerGroupSpecs:
      - groupName: trainer
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {num-gpus: "1", resources: '"{\"trainer_node\": 1}"'}
        template:
          metadata:
            labels: {timeslice.io/job-id: job-a, timeslice.io/group: trainers}
          spec:
            nodeSelector: {group.timeslice.io/trainers: "true"}
            tolerations:
              - {key: timeslice.io/shared, operator: Exists}
              - {key: nvidia.com/gpu, operator: Exists}
            resourceClaims: [{name: gpus, resourceClaimName: trainer-gpus}]
            containers:
              - name: ray
                image: YOUR_IMAGE
                env: *env
                resources:
                  claims: [{name: gpus}]
                  limits: {cpu: "8", memory: 110Gi}
      - groupName: rollout
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {resources: '"{\"rollout_node\": 1}"'}
        template:
          spec:
            containers:
              - name: ray
                image: YOUR_IMAGE
                env: *env
                resources:
                  limits: {cpu: "16", memory: 120Gi, nvidia.com/gpu: "1"}
