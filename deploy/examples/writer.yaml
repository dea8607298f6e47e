# A pod that shares its claim with reader: one stage, two publishes.
apiVersion: v1
kind: Pod
metadata:
  name: writer
  # It names the pod's directory. Without it, one is derived from the name.
  uid: writer
spec:
  containers:
    - name: app
      image: busybox
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: shared
