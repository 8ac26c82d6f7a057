# The server, with an Orthanc as its archive. docs/install.md has the first run.
name: vessel-tumor

services:
  server:
    build: .
    image: vessel-tumor
    # No registry holds this image, so one of that name would be a stranger's.
    pull_policy: build
    command: [serve, "http://orthanc:8042/dicom-web", --host, 0.0.0.0, --plain-http, localhost]
    environment:
      MONAI_LABEL_DICOMWEB_USERNAME: archive
      MONAI_LABEL_DICOMWEB_PASSWORD: ${ORTHANC_PASSWORD:?put a password in .env, as docs/install.md shows}
      # A proxy on the host does not come from loopback.
      FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-127.0.0.1}
      # Docker hands its own proxy settings to containers.
      no_proxy: orthanc
      # Which of two SEGs is the later one depends on the workstations' time zone.
      TZ: :/etc/host-localtime
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - workspace:/data
      - /etc/localtime:/etc/host-localtime:ro
    depends_on: [orthanc]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  orthanc:
    image: orthancteam/orthanc:26.4.2
    environment:
      DICOM_WEB_PLUGIN_ENABLED: "true"
      # The DICOM port would take no password.
      ORTHANC_JSON: |
        {
          "AuthenticationEnabled": true,
          "RegisteredUsers": {"archive": "${ORTHANC_PASSWORD:?put a password in .env, as docs/install.md shows}"},
          "RemoteAccessAllowed": true,
          "DicomServerEnabled": false,
          "DicomWeb": {"Enable": true}
        }
    ports:
      - 127.0.0.1:8042:8042
    volumes:
      - archive:/var/lib/orthanc/db
    restart: unless-stopped

volumes:
  workspace:
  archive:
