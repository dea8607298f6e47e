# A pod that has the same claim as writer, read-only.
apiVersion: v1
kind: Pod
metadata:
  name: reader
  # It names the pod's directory. Without it, one is derived from the name.
  uid: reader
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
        readOnly: true
