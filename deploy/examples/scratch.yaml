# A pod with an inline volume, which is erased when the pod goes.
apiVersion: v1
kind: Pod
metadata:
  name: scratch
  # It names the pod's directory. Without it, one is derived from the name.
  uid: scratch
spec:
  containers:
    - name: app
      image: busybox
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      csi:
        driver: dev.csi.example
        volumeAttributes:
          size: 16Mi
